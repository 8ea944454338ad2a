"""HiFi-GAN (Kong, Kim and Bae, 2020), a vocoder: log-mel spectrogram in, waveform out."""
