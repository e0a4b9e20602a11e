//! Settings for a load. They are opaque, so that a new one changes nothing that a program has compiled.

use std::ffi::c_char;
use std::time::Duration;

use engine::{Options, RunOptions};

use crate::pointers::{exclusive, free, give, text};
use crate::status::{guard, invalid, DemitasseStatus, Failure};

/// How to load a model. One set may serve any number of loads, and is not needed after them.
#[derive(Default)]
pub struct DemitasseOptions {
    threads: usize,
    max_memory: usize,
    activations: u32,
    context: usize,
    load_timeout: Option<Duration>,
    run_timeout: Option<Duration>,
    /// Holds the inputs that are declared per-sample or shared.
    declared: Options,
}

impl DemitasseOptions {
    pub(crate) fn new(threads: usize, max_memory: usize) -> Self {
        Self { threads, max_memory, ..Self::default() }
    }

    pub(crate) fn resolve(&self) -> Options {
        // A model always has its own threads. Those of the process would outlive the library.
        let threads = if self.threads == 0 { engine::get_num_threads() } else { self.threads };
        let options = self.declared.clone().threads(threads);
        let given = |value: usize| Some(value).filter(|&value| value > 0).into_iter();
        let options = given(self.max_memory).fold(options, Options::max_memory);
        let options = given(self.context).fold(options, Options::context);
        let options = self.load_timeout.into_iter().fold(options, Options::timeout);
        match self.activations {
            0 => options,
            bits => options.activations(bits),
        }
    }

    /// The options for each run of the model.
    pub(crate) fn for_runs(&self) -> RunOptions<'static> {
        self.run_timeout.into_iter().fold(RunOptions::new(), RunOptions::timeout)
    }
}

/// Makes the default options, in `*options`.
///
/// # Safety
///
/// `options` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_new(
    options: *mut *mut DemitasseOptions,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for the pointer.
    guard(|| unsafe { give(options, "options", || Ok(DemitasseOptions::default())) })
}

/// Sets the model's number of threads, which counts the caller's. 0 means one for each CPU.
///
/// # Safety
///
/// `options` has not been freed, and no other call is using it.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_threads(
    options: *mut DemitasseOptions,
    threads: usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for the pointer.
    guard(|| unsafe { edit(options, |options| options.threads = threads) })
}

/// Sets the most bytes that the weights and one run may take. 0 means the default limit.
///
/// # Safety
///
/// `options` has not been freed, and no other call is using it.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_max_memory(
    options: *mut DemitasseOptions,
    bytes: usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for the pointer.
    guard(|| unsafe { edit(options, |options| options.max_memory = bytes) })
}

/// Ends each run or feed of the model that takes longer with `DEMITASSE_TIMED_OUT`. The model stays
/// usable. 0 means no limit.
///
/// # Safety
///
/// `options` has not been freed, and no other call is using it.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_timeout(
    options: *mut DemitasseOptions,
    seconds: f64,
) -> DemitasseStatus {
    guard(|| {
        let timeout = duration(seconds)?;
        // SAFETY: the caller vouches for the pointer.
        unsafe { edit(options, |options| options.run_timeout = timeout) }
    })
}

/// Ends a load that takes longer with `DEMITASSE_TIMED_OUT`. 0 means no limit.
///
/// # Safety
///
/// `options` has not been freed, and no other call is using it.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_load_timeout(
    options: *mut DemitasseOptions,
    seconds: f64,
) -> DemitasseStatus {
    guard(|| {
        let timeout = duration(seconds)?;
        // SAFETY: the caller vouches for the pointer.
        unsafe { edit(options, |options| options.load_timeout = timeout) }
    })
}

/// With 8, lets the layers that have quantized weights round a float input to 8 bits, which is faster
/// and changes the results a little. 0 means as the file has it. The load checks the value.
///
/// # Safety
///
/// `options` has not been freed, and no other call is using it.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_activations(
    options: *mut DemitasseOptions,
    bits: u32,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for the pointer.
    guard(|| unsafe { edit(options, |options| options.activations = bits) })
}

/// Sets the most tokens that a session of a language model may hold. 0 means the file's number.
///
/// # Safety
///
/// `options` has not been freed, and no other call is using it.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_context(
    options: *mut DemitasseOptions,
    tokens: usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for the pointer.
    guard(|| unsafe { edit(options, |options| options.context = tokens) })
}

/// Declares that where samples run one by one, each gets its own row of this input, as of a mask.
/// The load checks the name.
///
/// # Safety
///
/// `options` has not been freed, and no other call is using it. `input` is a string, in UTF-8.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_per_sample(
    options: *mut DemitasseOptions,
    input: *const c_char,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for both pointers.
    guard(|| unsafe {
        let input = text(input, "input")?;
        edit(options, |options| options.declared = options.declared.clone().per_sample(input))
    })
}

/// Declares that where samples run one by one, each gets the whole of this input, as of a gallery.
/// The load checks the name.
///
/// # Safety
///
/// `options` has not been freed, and no other call is using it. `input` is a string, in UTF-8.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_shared(
    options: *mut DemitasseOptions,
    input: *const c_char,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for both pointers.
    guard(|| unsafe {
        let input = text(input, "input")?;
        edit(options, |options| options.declared = options.declared.clone().shared(input))
    })
}

/// Frees a set of options. As with `free`, `NULL` is ignored.
///
/// # Safety
///
/// `options` comes from `demitasse_options_new`, and no call uses it now or later.
#[no_mangle]
pub unsafe extern "C" fn demitasse_options_free(options: *mut DemitasseOptions) {
    // SAFETY: the caller gives it up.
    unsafe { free(options) }
}

/// # Safety
///
/// Unless it is null, `options` is live, and nothing else is using it.
unsafe fn edit(
    options: *mut DemitasseOptions,
    change: impl FnOnce(&mut DemitasseOptions),
) -> Result<(), Failure> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { exclusive(options, "options") }.map(change)
}

fn duration(seconds: f64) -> Result<Option<Duration>, Failure> {
    match seconds {
        0.0 => Ok(None),
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).ok()),
        _ => Err(invalid(format!("seconds is {seconds}, but must be 0 or more"))),
    }
}
