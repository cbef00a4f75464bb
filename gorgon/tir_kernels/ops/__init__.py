"""One spec for each of Gorgon's operators: its attributes, its tensors, the state it updates and a numpy reference.

A spec says what is computed and never how, so it needs no TVM. Layers emit these operators into Relax, and each back
end has a schedule for every one of them.
"""
