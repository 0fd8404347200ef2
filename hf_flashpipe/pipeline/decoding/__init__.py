"""The forward passes of `generate` on a cut model, with a cache on each stage.

Each rank that has prompts runs transformers' own loop, so sampling, beams, stopping and streamers are all stock. While
it waits for its logits, it runs its stage for the others.
"""
