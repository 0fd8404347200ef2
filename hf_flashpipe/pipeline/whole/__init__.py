"""The model of a script under `flashpipe launch`. It stays whole on every process, but its weights are handles.

Anything that the script does with it therefore gives DDP's result, if slowly. What training does often is handed to a
pipeline, when all processes do it together. That pipeline runs a mirror of the model, which has real weights.
"""
