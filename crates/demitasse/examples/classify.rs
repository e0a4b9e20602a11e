//! Classifies a handwritten digit, from a binary PGM file of 28 by 28 pixels.
//!
//! ```sh
//! cargo run --release --example classify examples/digits/model.onnx examples/digits/7.pgm
//! ```

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use demitasse::{Model, TensorView};

fn main() -> ExitCode {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [model, image] = arguments.as_slice() else {
        eprintln!("usage: classify MODEL IMAGE");
        return ExitCode::from(2);
    };
    match classify(model, image) {
        Ok(digit) => println!("{digit}"),
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

pub(crate) fn classify(model: &Path, image: &Path) -> Result<usize, Box<dyn Error>> {
    let file = std::fs::read(image).map_err(|cause| format!("cannot read {image:?}: {cause}"))?;
    let bytes = file.strip_prefix(b"P5\n28 28\n255\n");
    let bytes = bytes.ok_or("the image must be an 8-bit binary PGM file of 28 by 28 pixels")?;
    let pixels: Vec<f32> = bytes.iter().map(|&byte| f32::from(byte) / 255.0).collect();

    let model = Model::load(model)?;
    let input = model.inputs().first().ok_or("the model takes no input")?;
    let outputs = model.run(&[(input.name(), TensorView::new(&[1, 1, 28, 28], &pixels)?)])?;
    let (_, scores) = outputs.first().ok_or("the model gives no output")?;
    let best = scores.as_slice::<f32>()?.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
    Ok(best.ok_or("the model gives no scores")?.0)
}
