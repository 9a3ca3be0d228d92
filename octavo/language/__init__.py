"""Checkpoints, tokenizers and model definitions, with one subpackage per `model_type`."""
