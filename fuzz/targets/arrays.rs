//! The readers of .npy, .npz and .safetensors files.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| drop(demitasse_fuzz::read_input(file)));
