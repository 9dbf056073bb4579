"""The base class of `Pipe`, which is empty, because the registry attaches the stages at run time.

Editors and type checkers cannot follow that, so `methods.pyi` lists the same methods for them. The list is in
a stub because it names the layers above this one, which the code here must not import.
"""


class PipeMethods:
    pass
