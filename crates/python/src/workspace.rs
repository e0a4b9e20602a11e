//! The compiled part of `Workspace`. `_workspace.py` makes it a mapping.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self, ThreadId};

use pyo3::exceptions::{PyKeyError, PyRuntimeError};
use pyo3::prelude::*;

use crate::arguments;
use crate::arrays::{Input, into_numpy};
use crate::errors::OrRaise;
use crate::interrupt::interruptible;
use crate::model::{Model, name_from};

#[pyclass(frozen, name = "_Blobs", module = "demitasse._native")]
#[derive(Default)]
pub(crate) struct Workspace {
    tensors: Mutex<demitasse::Workspace>,
    /// The thread that is running a net. A signal handler runs on it while it holds `tensors`.
    runner: Mutex<Option<ThreadId>>,
    /// The last process to find `tensors` free. In any other, their holder was left behind by a fork.
    process: AtomicU32,
}

#[pymethods]
impl Workspace {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn get<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let tensor = self.find(key, |tensors, name| tensors.get(name).cloned())?;
        into_numpy(key.py(), tensor)
    }

    fn remove(&self, key: &Bound<'_, PyAny>) -> PyResult<()> {
        self.find(key, demitasse::Workspace::remove).map(drop)
    }

    fn insert(&self, key: &Bound<'_, PyAny>, array: &Bound<'_, PyAny>) -> PyResult<()> {
        let name = name_from(key, "the name")?;
        let array = Input::new(array, format_args!("the value for {:?}", &*name), None)?;
        let tensor = array.view()?.to_tensor().or_raise()?;
        self.with(key.py(), |tensors| drop(tensors.insert(&*name, tensor)))
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |tensors| tensors.iter().map(|(name, _)| name.to_owned()).collect())
    }

    #[pyo3(signature = (model, timeout=None))]
    fn run(
        &self,
        py: Python<'_>,
        model: &Model,
        timeout: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let timeout = timeout.map(arguments::timeout).transpose()?;
        interruptible(py, timeout, |options| {
            let mut tensors = lock(&self.tensors);
            *lock(&self.runner) = Some(thread::current().id());
            let outcome = tensors.run_with(&model.0, options);
            *lock(&self.runner) = None;
            outcome
        })
    }
}

impl Workspace {
    fn find<T: Send>(
        &self,
        key: &Bound<'_, PyAny>,
        find: impl FnOnce(&mut demitasse::Workspace, &str) -> Option<T> + Send,
    ) -> PyResult<T> {
        let missing = || PyKeyError::new_err((key.clone().unbind(),));
        let name = name_from(key, "the name").map_err(|_| missing())?;
        self.with(key.py(), |tensors| find(tensors, &name))?.ok_or_else(missing)
    }

    /// Waits for another thread's run without the GIL, which that run needs to poll for signals.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        access: impl FnOnce(&mut demitasse::Workspace) -> T + Send,
    ) -> PyResult<T> {
        let mut tensors = match self.tensors.try_lock() {
            Ok(tensors) => tensors,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.refuse_endless_wait()?;
                return Ok(py.detach(|| access(&mut lock(&self.tensors))));
            }
        };
        self.process.store(std::process::id(), Ordering::Relaxed);
        Ok(access(&mut tensors))
    }

    fn refuse_endless_wait(&self) -> PyResult<()> {
        if self.process.load(Ordering::Relaxed) != std::process::id() {
            return Err(PyRuntimeError::new_err(
                "the workspace was in use when this process was forked, so it may be half updated",
            ));
        }
        if *lock(&self.runner) == Some(thread::current().id()) {
            return Err(PyRuntimeError::new_err("the workspace is in the middle of a run"));
        }
        Ok(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
