//! Real models, through the public interface, against what qonnx and Caffe2 computed for them.

#[expect(dead_code, reason = "the example's `main` reads this process's arguments")]
#[path = "../examples/classify.rs"]
mod example;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use demitasse::{DType, ErrorKind, Model, Options, Tensor};

const DIGITS: &str = "examples/digits/model.onnx";
const SAMPLES: usize = 4;
const IMAGES: [usize; 4] = [SAMPLES, 1, 28, 28];

fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(relative)
}

/// The first rows of an array in an `.npz` file under `tests/data`.
fn stored(file: &str, name: &str, dtype: DType, shape: &[usize]) -> Tensor {
    let mut archive =
        zip::ZipArchive::new(File::open(path("tests/data").join(file)).unwrap()).unwrap();
    let mut npy = Vec::new();
    archive.by_name(&format!("{name}.npy")).unwrap().read_to_end(&mut npy).unwrap();
    let data = &npy[10 + usize::from(u16::from_le_bytes([npy[8], npy[9]]))..];
    Tensor::from_bytes(dtype, shape, &data[..shape.iter().product::<usize>() * dtype.size()])
        .unwrap()
}

fn assert_scores(outputs: &[(String, Tensor)], name: &str, file: &str) {
    let (_, actual) = outputs.iter().find(|output| output.0 == name).unwrap();
    let expected = stored(file, name, DType::F32, &[SAMPLES, 10]);
    assert_eq!(actual.shape(), expected.shape());
    for (a, b) in actual.as_slice::<f32>().unwrap().iter().zip(expected.as_slice::<f32>().unwrap())
    {
        assert!((a - b).abs() < 1e-3, "{file}: {a} for {b}");
    }
}

#[test]
fn each_form_of_the_digit_classifier_gives_the_scores_of_qonnx() {
    let images = stored("digits/inputs.npz", "x", DType::F32, &IMAGES);
    for (file, expected) in [
        (DIGITS, "digits/expected.npz"),
        ("tests/data/digits/qcdq.onnx", "digits/expected.npz"),
        ("tests/data/digits/thresholds.onnx", "digits/thresholds_expected.npz"),
    ] {
        let model = Model::load(path(file)).unwrap();
        assert_scores(&model.run(&[("x", images.view())]).unwrap(), "y", expected);
    }
}

#[test]
fn a_caffe2_net_gives_the_scores_of_caffe2() {
    let folder = path("tests/data/caffe2/mnist_qconv");
    let options = Options::new().init(folder.join("init_net.pb"));
    let model = options.load(folder.join("predict_net.pb")).unwrap();
    let images = stored("caffe2/mnist_qconv/inputs.npz", "data", DType::U8, &IMAGES);
    let outputs = model.run(&[("data", images.view())]).unwrap();
    assert_scores(&outputs, "prob", "caffe2/mnist_qconv/expected.npz");
}

#[test]
fn threads_share_a_model_that_came_from_bytes() {
    let model = Options::new().threads(2).load_bytes(fs::read(path(DIGITS)).unwrap()).unwrap();
    let images = stored("digits/inputs.npz", "x", DType::F32, &IMAGES);
    let run =
        || assert_scores(&model.run(&[("x", images.view())]).unwrap(), "y", "digits/expected.npz");
    std::thread::scope(|scope| {
        scope.spawn(run);
        run();
    });
}

#[test]
fn each_fault_has_its_kind() {
    let bytes = fs::read(path(DIGITS)).unwrap();
    let kind = |outcome: demitasse::Result<Model>| outcome.unwrap_err().kind();
    assert_eq!(kind(Model::load(path("absent.onnx"))), ErrorKind::Io);
    assert_eq!(kind(Options::new().load_bytes(&bytes[..1000])), ErrorKind::Format);
    assert_eq!(kind(Options::new().max_memory(1000).load_bytes(bytes)), ErrorKind::Memory);
}

#[test]
fn the_example_reads_a_seven() {
    assert_eq!(example::classify(&path(DIGITS), &path("examples/digits/7.pgm")).unwrap(), 7);
}
