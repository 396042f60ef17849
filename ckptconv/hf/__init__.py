"""All that is known about transformers and PEFT: their files, configs, names and ties."""
