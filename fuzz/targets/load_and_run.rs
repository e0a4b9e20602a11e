//! The importers of ONNX and Caffe2, the passes, the operators and the kernels.

#![no_main]

use demitasse_fuzz::{cross_models, load_and_run, mutate_model};
use libfuzzer_sys::{fuzz_crossover, fuzz_mutator, fuzz_target};

fuzz_target!(|file: &[u8]| load_and_run(file));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_model(data, size, max_size, seed)
});

fuzz_crossover!(|first: &[u8], second: &[u8], out: &mut [u8], seed: u32| {
    cross_models(first, second, out, seed)
});
