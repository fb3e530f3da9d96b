sample_rate: 16000
labels: [" ", a, b, c, d, e]
log_prediction: false
model_defaults: {enc_hidden: 16, pred_hidden: 8}
preprocessor:
  _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
  features: 16
encoder:
  _target_: nemo.collections.asr.modules.ConformerEncoder
  feat_in: 16
  n_layers: 1
  d_model: 16
  n_heads: 2
  subsampling_conv_channels: 4
  conv_kernel_size: 3
decoder:
  _target_: nemo.collections.asr.modules.RNNTDecoder
  prednet: {pred_hidden: 8, pred_rnn_layers: 1}
joint:
  _target_: nemo.collections.asr.modules.RNNTJoint
  fuse_loss_wer: false
  fused_batch_size: 2
  jointnet: {joint_hidden: 13, activation: relu}
aux_ctc:
  ctc_loss_weight: 0.3
  decoder: {_target_: nemo.collections.asr.modules.ConvASRDecoder, feat_in: 16, num_classes: 6, vocabulary: [" ", a, b, c, d, e]}
decoding: {strategy: greedy_batch, greedy: {max_symbols: 3}}
loss: {loss_name: default}
optim: {name: sgd, lr: 0.01}
