//! `demitasse._native`, whose names the Python package exports, unless they start with an underscore.
//!
//! A binding converts its arguments, releases the GIL, calls the library and converts the result.
//! Doc comments on bindings are their Python docstrings; their types are in `_native.pyi`.

mod arguments;
mod arrays;
mod bits;
mod codebook;
mod command;
mod compress;
mod dtypes;
mod elementwise;
mod embedding_bag;
mod errors;
mod fork;
mod fused_rows;
mod gil;
mod interrupt;
mod language;
mod model;
mod once;
mod partition;
mod qconv;
mod scatter;
mod step;
mod threads;
mod workspace;

/// The compiled part of demitasse. Import its names from `demitasse`.
// Borrowing an array's memory and reading its header rely on the GIL.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::bits::{
        bits_binary_conv, bits_conv, bits_im2col, bits_mean_magnitudes, bits_pad,
        bits_quantize_sign, bits_quantize_uniform, bits_sign_sums, bits_unify,
    };
    #[pymodule_export]
    use crate::codebook::{decode, decode_grad, encode, encode_blocks};
    #[pymodule_export]
    use crate::command::run_command;
    #[pymodule_export]
    use crate::compress::{CompressedLayer, compress};
    #[pymodule_export]
    use crate::embedding_bag::{embedding_bag, embedding_bag_grad, embedding_bags};
    #[pymodule_export]
    use crate::fused_rows::{dequantize_rows, quantize_rows};
    #[pymodule_export]
    use crate::language::{Generation, LanguageModel, Session, Tokenizer};
    #[pymodule_export]
    use crate::model::{Model, Port, load};
    #[pymodule_export]
    use crate::partition::{gather_by_key, gather_by_key_grad, lengths_partition, partition};
    #[pymodule_export]
    use crate::qconv::QConv;
    #[pymodule_export]
    use crate::scatter::{scatter, scatter_grad, scatter_nd_add, scatter_nd_add_grad};
    #[pymodule_export]
    use crate::step::Step;
    #[pymodule_export]
    use crate::threads::{get_num_threads, set_num_threads};
    #[pymodule_export]
    use crate::workspace::Workspace;

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::elementwise::add_functions(module)?;
        crate::fork::fill_foreign_cells(module.py())?;
        // PyO3 lists the private names too.
        module.delattr("__all__")
    }
}
