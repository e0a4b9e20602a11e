//! The rewriter of ONNX files, with and without calibration.

#![no_main]

use demitasse::{Compressor, DType, Options, Tensor};
use demitasse_fuzz::{MAX_MEMORY, cross_models, mutate_model, scratch_file};
use libfuzzer_sys::{fuzz_crossover, fuzz_mutator, fuzz_target};

fuzz_target!(|file: &[u8]| {
    demitasse::set_num_threads(1).unwrap();
    let (options, output) = (Options::new().max_memory(MAX_MEMORY), scratch_file("output"));
    let model = options.load_bytes(file).ok();
    let sample = model.as_ref().and_then(|model| {
        let port = model.inputs().first()?;
        let shape = Vec::from_iter(port.shape()?.iter().map(|size| size.unwrap_or(1).min(32)));
        (shape.len() <= 4).then(|| (port.name(), Tensor::zeros(DType::F32, &shape).unwrap()))
    });
    let samples = Vec::from_iter(sample.iter().map(|(name, tensor)| (*name, tensor.view())));

    // The length picks the settings, which leaves the whole input a model that the command reads.
    // The least bound above 0 has the result compared, and seldom refused.
    let compressor = Compressor::new().max_memory(MAX_MEMORY).min_cosine(f64::MIN_POSITIVE);
    let compressor = match file.len() % 8 {
        0 => compressor,
        1 => compressor.bits(2).calibrate(&samples),
        bits => compressor.bits(bits as u32 - 1),
    };
    if compressor.compress_bytes(file, &output).is_ok() && model.is_some() {
        // Decoding takes memory that the original did not.
        let options = options.max_memory(16 * MAX_MEMORY);
        options.load(output).expect("a model that loads still does when it is compressed");
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_model(data, size, max_size, seed)
});

fuzz_crossover!(|first: &[u8], second: &[u8], out: &mut [u8], seed: u32| {
    cross_models(first, second, out, seed)
});
