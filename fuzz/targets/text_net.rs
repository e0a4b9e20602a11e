//! The reader of Caffe2 nets in text form, and then a run.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| demitasse_fuzz::load_and_run(file));
