//! `demitasse._native`, whose names the Python package exports.
//!
//! A binding converts its arguments, releases the GIL, calls the library and converts the result.
//! Doc comments on bindings are their Python docstrings; their types are in `_native.pyi`.

mod arrays;
mod dtypes;
mod errors;
mod interrupt;
mod model;
mod threads;

/// The compiled part of demitasse. Import its names from `demitasse`.
#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::model::{Model, Port, load};
    #[pymodule_export]
    use crate::threads::{get_num_threads, set_num_threads};

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
