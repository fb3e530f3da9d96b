"""Whether two implementations computed the same thing."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from benchmarks.cases import Case, Result, Sample
from benchmarks.steps import Outputs

# For the losses and the gradients, by type. Peers sum the lattice in float32, which can cost a long utterance's
# gradient 1%, and a joiner in bfloat16 rounds its logits more coarsely than the float16 that stands in for it.
_TOLERANCES = {"float32": (1e-3, 0.05), "float16": (0.01, 0.2), "bfloat16": (0.1, 0.2)}


def sample_of(outputs: Outputs, case: Case) -> Sample:
    losses, gradients = outputs
    return [part.detach().float().cpu().numpy().copy() for part in (losses, *(_part(g, case) for g in gradients))]


def _part(gradient: Tensor, case: Case) -> Tensor:
    """Of the logits' gradient, whole frames: most cells hold almost nothing, but every path crosses each frame."""
    if case.kind in ("joint", "model"):
        return gradient.flatten()[:: 1 + 2 * (gradient.numel() // 100_000)]
    if case.kind == "packed":
        return gradient[:100]
    frames = case.lengths[-1][0]
    return gradient[-1, : frames : max((frames - 1) // 2, 1)]


def compare(sample: Sample, reference: Sample | None, case: Case) -> Result:
    """Relative L2 errors, and a ``failure`` if they are too large."""
    if not all(np.isfinite(part).all() for part in sample):
        return {"failure": "disagrees: its results are not finite"}
    if reference is None:
        return {}
    errors = [
        float(np.linalg.norm(part - wanted) / max(np.linalg.norm(wanted), 1e-30))
        for part, wanted in zip(sample, reference, strict=False)  # A forward pass has no gradients.
    ]
    loss, gradient = errors[0], max(errors[1:], default=0.0)
    result: Result = {"loss_error": loss, "gradient_error": gradient}
    loss_tolerance, gradient_tolerance = _TOLERANCES[case.dtype]
    if loss > loss_tolerance or gradient > gradient_tolerance:
        result["failure"] = f"disagrees: by {loss:.1e} in the loss and {gradient:.1e} in the gradient"
    return result
