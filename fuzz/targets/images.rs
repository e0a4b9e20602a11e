//! The readers of PNG and JPEG files.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| drop(demitasse_fuzz::read_input(file)));
