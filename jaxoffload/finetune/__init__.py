"""The commands `finetune`, `export` and `plan`. Start at commands.py.

Importing this loads none of the "llm" extra.
"""
