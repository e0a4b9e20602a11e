//! Loading a model, listing its inputs and outputs, and freeing it.

use std::ffi::{c_char, c_void, CString};

use engine::{Model, Options, Port, RunOptions};

use crate::dtype::{self, DemitasseType, DEMITASSE_ANY_TYPE};
use crate::options::DemitasseOptions;
use crate::pointers::{free, give, slice, store, text};
use crate::status::{guard, DemitasseStatus, Failure, DEMITASSE_BAD_MODEL};

/// A network that is ready to run. Several threads may run it at once.
pub struct DemitasseModel {
    pub(crate) model: Model,
    pub(crate) run_options: RunOptions<'static>,
    inputs: PortList,
    outputs: PortList,
}

/// An input or an output, as the model declares it.
#[repr(C)]
pub struct DemitassePort {
    /// Its name in the graph.
    pub name: *const c_char,
    /// The type of its elements.
    pub dtype: DemitasseType,
    /// The number of its axes, or -1 if that is open.
    pub rank: i32,
    /// The size of each axis, or -1 for one that is open.
    pub shape: *const i64,
}

struct PortList {
    ports: Vec<DemitassePort>,
    /// What the ports point to.
    _storage: Vec<(CString, Vec<i64>)>,
}

impl PortList {
    fn new(ports: &[Port]) -> Result<Self, Failure> {
        let own = |port: &Port| {
            let name = CString::new(port.name()).map_err(|_| Failure {
                status: DEMITASSE_BAD_MODEL,
                message: format!(
                    "the name {:?} has a null character, which C cannot pass",
                    port.name()
                ),
            })?;
            let sizes = port.shape().unwrap_or_default().iter();
            Ok((name, sizes.map(|size| size.map_or(-1, |size| size as i64)).collect()))
        };
        let storage: Vec<(CString, Vec<i64>)> =
            ports.iter().map(own).collect::<Result<_, Failure>>()?;
        let ports = ports.iter().zip(&storage).map(|(port, (name, shape))| DemitassePort {
            name: name.as_ptr(),
            dtype: port.dtype().map_or(DEMITASSE_ANY_TYPE, dtype::to_code),
            rank: port.shape().map_or(-1, |shape| shape.len() as i32),
            shape: shape.as_ptr(),
        });
        Ok(Self { ports: ports.collect(), _storage: storage })
    }
}

/// Loads an ONNX or QONNX file, with any external data beside it, into `*model`. A failure leaves
/// `NULL` there.
///
/// `threads` counts the caller's, and 0 means one for each CPU. `max_memory` is the most bytes that
/// the weights and one run may take, and 0 means the default limit.
///
/// # Safety
///
/// `path` is a string, in UTF-8, and `model` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_load(
    path: *const c_char,
    threads: usize,
    max_memory: usize,
    model: *mut *mut DemitasseModel,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for both pointers.
    unsafe { demitasse_load_with(path, &DemitasseOptions::new(threads, max_memory), model) }
}

/// Like `demitasse_load`, from the contents of a file. They are not needed after the call.
///
/// # Safety
///
/// `bytes` has `size` bytes, and `model` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_load_bytes(
    bytes: *const c_void,
    size: usize,
    threads: usize,
    max_memory: usize,
    model: *mut *mut DemitasseModel,
) -> DemitasseStatus {
    let options = DemitasseOptions::new(threads, max_memory);
    // SAFETY: the caller vouches for both pointers.
    unsafe { demitasse_load_bytes_with(bytes, size, &options, model) }
}

/// Like `demitasse_load`, with a set of options.
///
/// # Safety
///
/// `path` is a string, in UTF-8, `options` has not been freed, and `model` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_load_with(
    path: *const c_char,
    options: *const DemitasseOptions,
    model: *mut *mut DemitasseModel,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for all three pointers.
    guard(|| unsafe { load(model, options, |options| Ok(options.load(text(path, "path")?)?)) })
}

/// Like `demitasse_load_bytes`, with a set of options.
///
/// # Safety
///
/// `bytes` has `size` bytes, `options` has not been freed, and `model` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_load_bytes_with(
    bytes: *const c_void,
    size: usize,
    options: *const DemitasseOptions,
    model: *mut *mut DemitasseModel,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for all three pointers.
    guard(|| unsafe {
        load(model, options, |options| {
            Ok(options.load_bytes(slice(bytes.cast::<u8>(), size, "bytes")?)?)
        })
    })
}

/// Gives the inputs that a run needs, as an array that lasts as long as the model.
///
/// # Safety
///
/// `model` has not been freed, and `ports` and `count` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_inputs(
    model: *const DemitasseModel,
    ports: *mut *const DemitassePort,
    count: *mut usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for all three pointers.
    guard(|| unsafe { list(&slice(model, 1, "model")?[0].inputs, ports, count) })
}

/// Gives the outputs, as an array that lasts as long as the model.
///
/// # Safety
///
/// `model` has not been freed, and `ports` and `count` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_outputs(
    model: *const DemitasseModel,
    ports: *mut *const DemitassePort,
    count: *mut usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for all three pointers.
    guard(|| unsafe { list(&slice(model, 1, "model")?[0].outputs, ports, count) })
}

/// Frees a model, and waits for its threads to end. As with `free`, `NULL` is ignored.
///
/// # Safety
///
/// `model` comes from a load, and no call uses it now or later.
#[no_mangle]
pub unsafe extern "C" fn demitasse_free(model: *mut DemitasseModel) {
    // SAFETY: the caller gives it up.
    unsafe { free(model) }
}

/// # Safety
///
/// Unless they are null, `target` may be written to, and `options` is live.
unsafe fn load(
    target: *mut *mut DemitasseModel,
    options: *const DemitasseOptions,
    make: impl FnOnce(Options) -> Result<Model, Failure>,
) -> Result<(), Failure> {
    // SAFETY: the caller vouches for both pointers.
    unsafe {
        give(target, "model", || {
            let options = &slice(options, 1, "options")?[0];
            let model = make(options.resolve())?;
            let (inputs, outputs) =
                (PortList::new(model.inputs())?, PortList::new(model.outputs())?);
            Ok(DemitasseModel { model, run_options: options.for_runs(), inputs, outputs })
        })
    }
}

/// # Safety
///
/// Unless they are null, `ports` and `count` may be written to.
unsafe fn list(
    list: &PortList,
    ports: *mut *const DemitassePort,
    count: *mut usize,
) -> Result<(), Failure> {
    // SAFETY: the caller vouches for both pointers.
    unsafe {
        store(ports, list.ports.as_ptr(), "ports").and(store(count, list.ports.len(), "count"))
    }
}
