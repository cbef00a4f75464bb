from gorgon.runtime.tensors import tensor_bytes


def budget_for(engine, pages):
    """The `max_memory` that leaves room for that many K/V pages."""
    counted = [spec for spec in engine.manifest.tensors if (spec.role, spec.dtype) != ("state", "int32")]
    return sum(tensor_bytes(spec) * (pages if spec.role == "pages" else 1) for spec in counted)
