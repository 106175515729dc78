"""Will it fit? One search, one adviser and one report, for `finetune` and both `plan`s."""
