"""Whole models that users saved with a release still open and train. Run as a script, this records a release's.

Each toolkit is imported where it is used, so that collecting these tests costs nothing.
"""

import copy
import json
import warnings

import numpy as np
import pytest
import torch
from fusing import assert_same_tensors, outcome

from cupy_rnnt import compat
from cupy_rnnt.toolkits import fuse
from support import released

TENSORFLOW_MODULES = ["cupy_rnnt.tensorflow", "cupy_rnnt.compat.warprnnt_tensorflow"]


def transformers_step(model, batch):
    return model(**batch).loss


def nemo_step(model, batch):
    from lightning.pytorch import Trainer

    model.set_trainer(Trainer(accelerator="cpu", logger=False, enable_checkpointing=False))
    model.setup_optimization()
    model.log_dict = lambda logs: None
    return model.training_step(batch, 0)["loss"]


def espnet_step(model, batch):
    return model(*batch)[0]


STEPS = {"transformers": transformers_step, "nemo": nemo_step, "espnet": espnet_step}


def step_of(name, model, batch):
    """In eval mode, so that no dropout mask decides the result."""
    return outcome(model.eval(), lambda model: STEPS[name.partition("_")[0]](model, batch))


@pytest.mark.parametrize("use", [lambda model: model, fuse, copy.deepcopy], ids=["as_it_is", "fused_again", "copied"])
@pytest.mark.parametrize("path", released.each("*.model"))
def test_a_pickled_model_is_still_fused_and_gives_the_same_step(path, use):
    saved = torch.load(path, weights_only=False)
    step = step_of(path.stem, use(saved["model"]), saved["batch"])
    assert not step.made_lattice
    torch.testing.assert_close(step.loss, saved["loss"], rtol=1e-5, atol=0)
    assert_same_tensors(step.gradients, {name: torch.from_numpy(array) for name, array in saved["gradients"].items()})


def keras_batch():
    encoder, _, _, _, *transcripts = (tensor.detach().numpy() for tensor in released.inputs())
    return [encoder, *transcripts]


def keras_results(model):
    """The losses, before and after a step of the saved optimizer."""
    before = model.predict_on_batch(keras_batch())
    model.train_on_batch(keras_batch())
    return [before.tolist(), model.predict_on_batch(keras_batch()).tolist()]


@pytest.mark.parametrize("path", released.each("model.keras"))
def test_a_saved_keras_model_predicts_and_trains_as_it_did(path):
    import keras

    from cupy_rnnt.tensorflow import RNNTLoss

    model = keras.models.load_model(path)
    assert type(model.layers[-1]) is RNNTLoss
    np.testing.assert_allclose(keras_results(model), json.loads(path.with_name("keras.json").read_text()), rtol=1e-5)


@pytest.mark.parametrize("path", released.each("tensorflow_signatures.json"))
def test_the_tensorflow_signatures_have_only_gained_parameters_with_defaults(path):
    released.assert_signatures_hold(path)


def models():
    """Unfused models with their batches, by name."""
    import parakeets
    import test_fuse_espnet as espnet
    import test_fuse_nemo as nemo

    compat.install("warprnnt_pytorch")
    speech = torch.randn(2, 28, 12, generator=torch.Generator().manual_seed(0))
    spoken = speech, torch.tensor([28, 20]), torch.tensor([[3, 4, 5], [5, 3, -1]]), torch.tensor([3, 2])
    small = {
        "encoder": {"d_model": 8, "ff_expansion_factor": 1, "pos_emb_max_len": 16},
        "model_defaults": {"enc_hidden": 8},
    }
    transducer = espnet.transducer(fastemit_lambda=0.1)
    transducer.encoder.pos_enc.pe = None  # A table of 320 kB, which it makes again at the size that it needs.
    return {
        "transformers_tdt": (parakeets.parakeet("TDT"), parakeets.batch("TDT")),
        "transformers_lora": (parakeets.with_lora(parakeets.parakeet("RNNT")), parakeets.batch("RNNT")),
        "transformers_streaming": (parakeets.parakeet("Streaming"), parakeets.batch("Streaming")),
        "transformers_prompted": (parakeets.parakeet("Prompted"), parakeets.batch("Prompted")),
        "nemo_rnnt": (nemo.build(small, {"joint": {"jointnet": {"dropout": 0.2}}}), nemo.BATCH),
        "nemo_tdt": (nemo.build(small, nemo.tdt(sigma=0.05), fuse_loss_wer=True), nemo.BATCH),
        "espnet_transducer": (transducer, spoken),
        "espnet_asr": (espnet.asr(), spoken),
    }


def keras_model():
    import keras

    from cupy_rnnt.tensorflow import RNNTLoss

    keras.utils.set_random_seed(0)
    features, labels = keras.Input([None, 9]), keras.Input([None], dtype="int32")
    lengths = keras.Input([], dtype="int32"), keras.Input([], dtype="int32")
    predicted = keras.layers.Embedding(9, 9)(keras.ops.pad(labels, [[0, 0], [1, 0]]))
    logits = keras.layers.Dense(9)(keras.ops.expand_dims(features, 2) + keras.ops.expand_dims(predicted, 1))
    loss = RNNTLoss(blank=-1, reduction="none", topology=released.DURATIONS, fastemit_lambda=0.1)
    model = keras.Model([features, labels, *lengths], loss(logits, labels, *lengths))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    model.train_on_batch(keras_batch())
    return model


def record(folder):
    warnings.filterwarnings("error", ".*cannot be fused")
    for name, (model, batch) in models().items():
        step = step_of(name, fuse(model), batch)  # So it is saved with whatever a step leaves in it.
        model.train().zero_grad()
        if name.startswith("nemo"):  # Fused or not, it cannot be pickled with the local functions in these.
            del model.log_dict, model.preprocessor.featurizer.forward
            model.decoding = model.wer.decoding = model.wer.decode = None
        gradients = {name: gradient.numpy() for name, gradient in step.gradients.items()}
        torch.save(
            {"model": model, "batch": batch, "loss": step.loss, "gradients": gradients}, folder / f"{name}.model"
        )
        released.keep_if_new(folder / f"{name}.model")
    model = keras_model()
    model.save(folder / "model.keras")
    if released.keep_if_new(folder / "model.keras"):
        (folder / "keras.json").write_text(json.dumps(keras_results(model)) + "\n")
    released.record_signatures(folder / "tensorflow_signatures.json", TENSORFLOW_MODULES)


if __name__ == "__main__":
    record(released.folder_to_record())
