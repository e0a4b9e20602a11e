//! Loading a model, and running it on inputs that it takes.

use std::time::Duration;

use demitasse::{DType, ErrorKind, Model, Options, Port, RunOptions, Tensor, Workspace};

use crate::MAX_MEMORY;

/// The types of inputs that are named like `x:4:2,3`, by the number in the middle.
const DTYPES: [DType; 12] = {
    use DType::*;
    [Bool, I8, U8, I16, F32, U16, I32, U32, I64, U64, F16, F64]
};

/// A model may hold an endless loop, so only a run that outlasts its timeout hangs.
const TIMEOUT: Duration = Duration::from_millis(100);

/// Runs the model with and without the passes.
pub fn load_and_run(file: &[u8]) {
    // The length picks the rarer settings, which leaves the whole input a model that the command reads.
    demitasse::set_num_threads(if file.len().is_multiple_of(8) { 3 } else { 1 }).unwrap();
    let options = Options::new().max_memory(MAX_MEMORY);
    let draws = file.windows(6).any(|word| word == b"Random");
    let outputs =
        [true, false].map(|optimize| match options.clone().optimize(optimize).load_bytes(file) {
            Ok(model) => run(&model, draws),
            Err(error) => Err(error.kind()),
        });
    if let [Ok(fast), Ok(plain)] = &outputs {
        let dtypes = |outputs: &[Tensor]| Vec::from_iter(outputs.iter().map(Tensor::dtype));
        assert_eq!(dtypes(fast), dtypes(plain), "the passes changed the types");
    }
}

/// A model that `draws` random numbers gives other results on each run.
fn run(model: &Model, draws: bool) -> Result<Vec<Tensor>, ErrorKind> {
    let tensors: Option<Vec<Tensor>> = model.inputs().iter().take(16).map(make_input).collect();
    let tensors = tensors.ok_or(ErrorKind::Memory)?;
    let names = model.inputs().iter().map(Port::name);
    let inputs = Vec::from_iter(names.clone().zip(tensors.iter().map(Tensor::view)));
    let _ = model.steps(&inputs);
    let limited = || RunOptions::new().timeout(TIMEOUT);
    let first = model.run_with(&inputs, limited()).map_err(|error| error.kind())?;

    // The second run gets the buffers of the first, which shows any element that is left unwritten.
    let second = model.run_with(&inputs, limited()).unwrap_or_default();
    for ((name, first), (_, second)) in first.iter().zip(second) {
        assert!(draws || first.as_bytes() == second.as_bytes(), "two runs differ in {name:?}");
    }
    let mut workspace = Workspace::new();
    names.zip(tensors).for_each(|(name, tensor)| drop(workspace.insert(name, tensor)));
    let _ = workspace.run_with(model, limited());
    Ok(first.into_iter().map(|(_, output)| output).collect())
}

/// Small numbers, which serve as indices and sizes too. `None` if the input is too large.
fn make_input(port: &Port) -> Option<Tensor> {
    // A Caffe2 net declares neither types nor shapes, so its inputs' names do.
    let mut parts = port.name().split(':').skip(1);
    let named_dtype = parts.next().and_then(|number| DTYPES.get(number.parse::<usize>().ok()?));
    let dtype = port.dtype().or(named_dtype.copied()).unwrap_or(DType::F32);
    let shape: Vec<usize> = match port.shape() {
        Some(declared) => declared.iter().map(|size| size.unwrap_or(2)).collect(),
        None => parts.flat_map(|sizes| sizes.split(',').flat_map(str::parse)).collect(),
    };
    let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
    let mut random = fastrand::Rng::with_seed(len.filter(|&len| len <= 1 << 14)? as u64);
    let mut tensor = Tensor::zeros(dtype, &shape).ok()?;
    for element in tensor.view_mut().as_bytes_mut().chunks_mut(dtype.size()) {
        match dtype {
            DType::F32 => element.copy_from_slice(&(random.f32() * 4.0 - 1.0).to_le_bytes()),
            DType::F64 => element.copy_from_slice(&(random.f64() * 4.0 - 1.0).to_le_bytes()),
            _ => element[0] = random.u8(..2),
        }
    }
    Some(tensor)
}
