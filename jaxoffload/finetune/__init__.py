"""The commands `finetune` and `plan`. Importing this loads none of the "llm" extra."""
