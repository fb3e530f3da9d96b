"""The layer in Keras models."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt.tensorflow import RNNTLoss, _layers, rnnt_loss
from support.expectations import assert_close, in_layout, ragged_batch
from support.reference import by_enumeration, random_batch

keras = tf.keras
BATCH = random_batch([5, 4, 3, 5], [3, 1, 2, 0], 7)
RATE = 0.25


def make_model(**options):
    """One weight for each class, which starts at 0 and is added to the logits."""
    inputs = [keras.Input((None, None, 7)), keras.Input((None,), dtype="int32")]
    inputs += [keras.Input((), dtype="int32"), keras.Input((), dtype="int32")]
    shift = keras.layers.Dense(7, kernel_initializer="identity", name="shift")
    return keras.Model(inputs, RNNTLoss(**{"blank": 0} | options)(shift(inputs[0]), *inputs[1:]))


def fit_one_step(model, **keywords):
    model.compile(keras.optimizers.SGD(RATE), **keywords)
    history = model.fit(list(BATCH), batch_size=4, shuffle=False, verbose=0).history
    return np.float32(history["loss"][0]), model.get_layer("shift").bias.numpy()


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fit_descends_the_mean_loss(reduction, replicas):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope() if replicas == 2 else contextlib.nullcontext():
        loss, bias = fit_one_step(make_model(reduction=reduction))
    expected = by_enumeration(*BATCH, blank=0)
    assert_close(loss, expected.losses.mean())
    assert_close(bias, -RATE * expected.grad.sum((1, 2)).mean(0))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_mixed_precision_reaches_the_loss_uncast(half):
    keras.mixed_precision.set_global_policy(f"mixed_{half}")
    try:
        model = make_model()
    finally:
        keras.mixed_precision.set_global_policy("float32")
    with mock.patch.object(_layers, "rnnt_loss", side_effect=rnnt_loss) as spy:
        loss, bias = fit_one_step(model, auto_scale_loss=False)
    assert {call.args[0].dtype.name for call in spy.call_args_list} == {half}
    assert model.output.dtype == "float32"
    dtype = tf.as_dtype(half).as_numpy_dtype
    expected = by_enumeration(BATCH.logits.astype(dtype), *BATCH[1:], blank=0)
    assert_close(loss, expected.losses.mean())
    rounding = np.abs(expected.grad).sum((1, 2)).mean(0) * RATE * 2.0 ** -{"float16": 10, "bfloat16": 7}[half]
    np.testing.assert_array_less(np.abs(bias + RATE * expected.grad.sum((1, 2)).mean(0)), rounding)


def test_float32_logits_stay_so_under_a_mixed_policy():
    layer = RNNTLoss(blank=0, reduction="none", dtype="mixed_float16")
    assert_close(layer(*BATCH).numpy(), by_enumeration(*BATCH, blank=0).losses)


def test_the_layer_turns_xla_off():
    with pytest.warns(UserWarning, match="jit_compile"):
        loss, _ = fit_one_step(make_model(), jit_compile=True)
    assert_close(loss, by_enumeration(*BATCH, blank=0).losses.mean())


def test_a_compiled_loss_under_xla_names_the_cure():
    def loss(targets, logits):
        return rnnt_loss(logits, tf.cast(targets, tf.int32), *BATCH[2:], blank=0)

    model = keras.Sequential([keras.Input((5, 4, 7)), keras.layers.Dense(7)])
    model.compile("sgd", loss, jit_compile=True)
    with pytest.raises(RuntimeError, match=r"jit_compile=False to model\.compile"):
        model.train_on_batch(BATCH.logits, BATCH.targets)
    model.compile("sgd", loss, jit_compile=False)
    expected = by_enumeration(model(BATCH.logits).numpy(), *BATCH[1:], blank=0).losses.mean()
    assert_close(np.float32(model.train_on_batch(BATCH.logits, BATCH.targets)), expected)


@pytest.mark.parametrize("topology", ["modified", TDT([1, 2], sigma=0.05), MultiBlank([2, 4], sigma=0.1)], ids=str)
def test_a_keras_file_keeps_the_options(tmp_path, topology):
    options = {"blank": -1, "topology": topology, "delay_penalty": 0.1, "clamp": 0.5}
    make_model(reduction="none", **options).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert {name: getattr(model.layers[-1], name) for name in options} == options
    batch = ragged_batch(blank=-1, topology=topology)
    assert_close(model.predict(list(batch), verbose=0), by_enumeration(*batch, **options).losses)


def test_a_band():
    batch, options = in_layout(ragged_batch(), "band")
    loss = RNNTLoss(blank=0, reduction="none")(*batch, **options)
    assert_close(loss.numpy(), by_enumeration(*batch, blank=0, **options).losses)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_mask_on_the_logits_is_dropped_in_silence():
    loss = RNNTLoss(blank=0, reduction="none")(keras.layers.Masking()(BATCH.logits), *BATCH[1:])
    assert_close(loss.numpy(), by_enumeration(*BATCH, blank=0).losses)


def test_a_bad_option_is_refused_when_the_layer_is_made():
    with pytest.raises(ValueError, match="reduction"):
        RNNTLoss(blank=0, reduction="sum_over_batch_size")
