"""Runs the functions that Inductor would compile, with their decompositions, but without the compiler."""

from torch import Tensor

from octavo.quant.inductor.aoti_cache import CompiledFunction


def run_compiled_functions_eagerly(monkeypatch):
    def load_eager_function(compiled_function, arguments):
        compiled_function._get_input_specs(arguments)  # checks the number of arguments

        def run_module(inputs):
            outputs = compiled_function._module(inputs)
            return [outputs] if isinstance(outputs, Tensor) else outputs

        return run_module

    monkeypatch.setattr(CompiledFunction, "_load", load_eager_function)
