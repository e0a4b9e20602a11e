//! Running a model on the caller's buffers.

use std::ffi::{c_char, c_void};

use engine::{Model, Port, Tensor, TensorView};

use crate::dtype::{self, DemitasseType};
use crate::model::DemitasseModel;
use crate::pointers::{check, slice, text};
use crate::status::{guard, invalid, DemitasseStatus, Failure, DEMITASSE_SHORT_BUFFER};

/// The most axes that a tensor can have.
pub const DEMITASSE_MAX_RANK: usize = 64;

/// A row-major tensor that a run reads in place.
#[repr(C)]
pub struct DemitasseInput {
    /// The name of the model's input.
    pub name: *const c_char,
    /// The type of the elements.
    pub dtype: DemitasseType,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis.
    pub shape: *const usize,
    /// The elements, aligned to their size.
    pub data: *const c_void,
    /// The bytes at `data`, which must be just those of the elements.
    pub size: usize,
}

/// A buffer for an output. The caller sets the first three fields, and a run sets the rest.
#[repr(C)]
pub struct DemitasseOutput {
    /// The name of the model's output.
    pub name: *const c_char,
    /// Where the elements go, in row-major order.
    pub data: *mut c_void,
    /// The bytes that there is room for at `data`.
    pub capacity: usize,
    /// The bytes that the elements take.
    pub size: usize,
    /// The type of the elements.
    pub dtype: DemitasseType,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis.
    pub shape: [usize; DEMITASSE_MAX_RANK],
}

/// Runs the model, and copies the outputs that are asked for into their buffers. A model that fixes
/// its batch size at 1 takes any number of samples along the first axis.
///
/// A failure changes no buffer. With `DEMITASSE_SHORT_BUFFER`, every output's size, type and shape
/// are set all the same.
///
/// # Safety
///
/// `model` has not been freed. Each pointer leads to as much as its count, rank, size or capacity
/// says, and may be null only if that is 0.
#[no_mangle]
pub unsafe extern "C" fn demitasse_run(
    model: *const DemitasseModel,
    inputs: *const DemitasseInput,
    input_count: usize,
    outputs: *mut DemitasseOutput,
    output_count: usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for every pointer, and the helpers refuse a null one.
    guard(|| unsafe {
        let DemitasseModel { model, run_options, .. } = &slice(model, 1, "model")?[0];
        let inputs = slice(inputs, input_count, "inputs")?.iter().enumerate();
        let inputs = inputs.map(|(at, input)| view(input, at)).collect::<Result<Vec<_>, _>>()?;
        if output_count > 0 {
            check(outputs, output_count, "outputs")?;
        }
        let outputs = (0..output_count).map(|at| Target::new(model, outputs.add(at), at));
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;

        let results = model.run_with(&inputs, *run_options)?;
        let result = |target: &Target| &results[target.position];
        outputs.iter().for_each(|target| target.describe(&result(target).1));
        outputs.iter().try_for_each(|target| target.check_room(result(target)))?;
        outputs.iter().for_each(|target| target.fill(&result(target).1));
        Ok(())
    })
}

/// # Safety
///
/// As for `demitasse_run`.
unsafe fn view(input: &DemitasseInput, at: usize) -> Result<(&str, TensorView<'_>), Failure> {
    // SAFETY: the caller vouches for the pointers in `input`.
    let (name, shape, bytes) = unsafe {
        (
            text(input.name, format_args!("inputs[{at}].name"))?,
            slice(input.shape, input.rank, format_args!("inputs[{at}].shape"))?,
            slice(input.data.cast::<u8>(), input.size, format_args!("inputs[{at}].data"))?,
        )
    };
    let dtype = dtype::from_code(input.dtype).ok_or_else(|| {
        invalid(format!(
            "inputs[{at}].dtype is {}, but must be a type such as DEMITASSE_FLOAT32",
            input.dtype
        ))
    })?;
    let view = TensorView::from_bytes(dtype, shape, bytes);
    Ok((name, view.map_err(|error| invalid(format!("input {name:?}: {error}")))?))
}

/// A checked output. It stays a pointer, since the fields that a run sets may be uninitialized.
struct Target {
    output: *mut DemitasseOutput,
    data: *mut u8,
    capacity: usize,
    /// Among the model's outputs.
    position: usize,
}

impl Target {
    /// # Safety
    ///
    /// `output` and its buffer may be written to for as long as the result lives.
    unsafe fn new(model: &Model, output: *mut DemitasseOutput, at: usize) -> Result<Self, Failure> {
        // SAFETY: the caller of the run has set these three fields.
        let (name, data, capacity) = unsafe {
            let name = text((*output).name, format_args!("outputs[{at}].name"))?;
            (name, (*output).data.cast::<u8>(), (*output).capacity)
        };
        if capacity > 0 {
            check(data, capacity, format_args!("outputs[{at}].data"))?;
        }
        let names = || model.outputs().iter().map(Port::name);
        let position = names().position(|known| known == name).ok_or_else(|| {
            invalid(format!(
                "the model has no output {name:?}; its outputs are {:?}",
                Vec::from_iter(names())
            ))
        })?;
        Ok(Self { output, data, capacity, position })
    }

    fn describe(&self, tensor: &Tensor) {
        let (rank, mut shape) = (tensor.shape().len(), [0; DEMITASSE_MAX_RANK]);
        shape[..rank].copy_from_slice(tensor.shape());
        // SAFETY: `new` was promised that the output may be written to.
        unsafe {
            (*self.output).size = tensor.as_bytes().len();
            (*self.output).dtype = dtype::to_code(tensor.dtype());
            (*self.output).rank = rank;
            (*self.output).shape = shape;
        }
    }

    fn check_room(&self, (name, tensor): &(String, Tensor)) -> Result<(), Failure> {
        let (size, capacity) = (tensor.as_bytes().len(), self.capacity);
        if size <= capacity {
            return Ok(());
        }
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let message = format!("output {name:?} is {dtype} {shape:?} and takes {size} bytes, but its capacity is {capacity}");
        Err(Failure { status: DEMITASSE_SHORT_BUFFER, message })
    }

    fn fill(&self, tensor: &Tensor) {
        let bytes = tensor.as_bytes();
        // SAFETY: the copy stays within the capacity, and the tensor is the engine's own memory.
        unsafe {
            self.data.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(self.capacity))
        };
    }
}
