//! Changes to a model that leave it well formed, so that they reach the operators and the passes.
//!
//! Nothing here lists operators or attributes. They come from the models of the corpus.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;

use crate::wire::{self, Field, RAW_DATA, Value};

const DEPTH: usize = 8;
const FLOATS: [f32; 12] =
    [0.0, -0.0, 1.0, -1.0, 0.5, 8.0, 64.0, 1e-40, 1e9, f32::MAX, f32::INFINITY, f32::NAN];

/// Changes the model in `data[..size]`, and gives its new size.
pub fn mutate_model(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut random = Rng::with_seed(seed.into());
    let Some(mut model) = wire::parse(&data[..size], DEPTH).filter(|_| random.u8(..8) > 0) else {
        return fuzzer_mutate(data, size, max_size);
    };
    match random.u8(..8) {
        0 => replace_everywhere(&mut model, &mut random),
        _ => change_one_field(&mut model, &mut random),
    }
    if random.u8(..16) > 0 {
        wire::for_each_message(&mut model, &mut Vec::new(), &mut |_, fields| fit_data(fields));
    }
    store(&model, &mut data[..max_size]).unwrap_or(size.min(max_size))
}

/// Writes to `out` the first model with a field of the second, such as a node, an attribute or an
/// operator's name, and gives its size.
pub fn cross_models(first: &[u8], second: &[u8], out: &mut [u8], seed: u32) -> usize {
    let mut random = Rng::with_seed(seed.into());
    let mut cross = || {
        let (mut model, mut donor) = (wire::parse(first, DEPTH)?, wire::parse(second, DEPTH)?);
        let (place, mut gift) = with_field(
            &mut donor,
            &mut random,
            |_, _| true,
            |path, fields, at, _| (path.to_vec(), fields[at].clone()),
        )?;
        // A node from another graph must read this one's values.
        let names = names(&mut model);
        if let Value::Message(fields) = &mut gift.value
            && matches!((place.as_slice(), gift.tag), ([7], 1) | ([], 2))
        {
            for input in fields.iter_mut().filter(|field| field.tag == 1) {
                input.value = Value::Bytes(random.choice(&names)?.clone());
            }
        }
        let (replaces, tag) = (random.bool(), gift.tag);
        let fits = |path: &[u32], field: &Field| path == place && (!replaces || field.tag == tag);
        with_field(&mut model, &mut random, fits, |_, fields, at, _| {
            fields.splice(at..at + usize::from(replaces), [gift.clone()]);
        })?;
        store(&model, out)
    };
    cross().unwrap_or(0)
}

fn change_one_field(model: &mut Vec<Field>, random: &mut Rng) {
    let names = names(model);
    // Weights that are listed one by one would crowd out all else.
    let is_any = random.u8(..8) == 0;
    let fits = |_: &[u32], field: &Field| {
        is_any || !matches!(field.value, Value::Float(_)) || field.tag == 2
    };
    with_field(model, random, fits, |_, fields, at, random| {
        match (random.u8(..10), &mut fields[at].value) {
            (0, _) => drop(fields.remove(at)),
            (1, _) => fields.insert(at, fields[at].clone()),
            (_, Value::Integer(number)) => *number = integer(*number, random),
            (_, Value::Float(bytes)) => *bytes = float(random),
            (_, Value::Message(inner)) => random.shuffle(inner),
            (2..6, Value::Bytes(name)) if names.contains(name) => {
                name.clone_from(&names[random.usize(..names.len())]);
            }
            (_, Value::Bytes(bytes)) => change_bytes(bytes, random),
        }
    });
}

fn change_bytes(bytes: &mut Vec<u8>, random: &mut Rng) {
    if let Some(colon) =
        bytes.iter().rposition(|&byte| byte == b':').filter(|_| wire::is_name(bytes))
    {
        // The name of a Caffe2 input, which ends in its shape.
        let shape = String::from_utf8_lossy(&bytes.split_off(colon + 1)).into_owned();
        let mut sizes = Vec::from_iter(shape.split(',').flat_map(str::parse::<u64>));
        let at = random.usize(..=sizes.len());
        let new = Some(integer(1, random)).filter(|_| random.u8(..4) > 0);
        sizes.splice(at..sizes.len().min(at + random.usize(..4).min(1)), new);
        return bytes.extend(Vec::from_iter(sizes.iter().map(u64::to_string)).join(",").bytes());
    }
    let len = bytes.len();
    match random.u8(..4) {
        0 | 1 if len >= 8 => {
            let word = &mut bytes.as_chunks_mut().0[random.usize(..len / 8)];
            *word = integer(u64::from_le_bytes(*word), random).to_le_bytes();
        }
        0..3 if len >= 4 => bytes.as_chunks_mut().0[random.usize(..len / 4)] = float(random),
        _ => {
            bytes.resize(len + 8, 0);
            let len = fuzzer_mutate(bytes, len, len + 8);
            bytes.truncate(len);
        }
    }
}

/// Gives a size another value wherever it appears, so that shapes which agreed still do.
fn replace_everywhere(model: &mut Vec<Field>, random: &mut Rng) {
    // The sizes of ONNX's tensors and of its inputs, and the lists of Caffe2's arguments.
    let size = |path: &[u32], field: &Field| match (path, field.tag, &field.value) {
        ([7, 5] | [7, 11, _, ..], 1, &Value::Integer(size)) if path.len() != 4 => Some(size),
        ([2, 5], 6, &Value::Integer(size)) => Some(size),
        _ => None,
    };
    let is_size = |path: &[u32], field: &Field| size(path, field).is_some();
    let old = with_field(model, random, is_size, |path, fields, at, _| size(path, &fields[at]));
    let Some(old) = old.flatten() else { return };
    let new = if random.u8(..3) == 0 { 0 } else { integer(old, random) };
    wire::for_each_message(model, &mut Vec::new(), &mut |path, fields| {
        for field in fields.iter_mut().filter(|field| size(path, field) == Some(old)) {
            field.value = Value::Integer(new);
        }
    });
}

/// If these are the fields of an ONNX tensor, repeats or cuts its data to fill its shape.
fn fit_data(fields: &mut [Field]) {
    /// By the number of the element type.
    const WIDTHS: [u64; 14] = [1, 4, 1, 1, 2, 2, 4, 8, 1, 1, 2, 8, 4, 8];

    let len = fields.iter().fold(1u64, |len, field| match (field.tag, &field.value) {
        (1, &Value::Integer(size)) => len.saturating_mul(size),
        (2, &Value::Integer(dtype)) => len.saturating_mul(WIDTHS[dtype as usize % WIDTHS.len()]),
        _ => len,
    });
    for field in fields.iter_mut().filter(|field| field.tag == RAW_DATA && len <= 1 << 14) {
        if let Value::Bytes(data) = &mut field.value {
            *data = data
                .iter()
                .copied()
                .cycle()
                .chain(std::iter::repeat(0))
                .take(len as usize)
                .collect();
        }
    }
}

fn integer(old: u64, random: &mut Rng) -> u64 {
    match random.u8(..8) {
        0..3 => random.i64(-2..6) as u64,
        3 => random.u64(..70),
        4 => old.wrapping_add_signed(random.i64(-2..=2)),
        5 => (1u64 << random.u32(..25)).wrapping_add_signed(random.i64(-1..=1)),
        6 => random.choice([i64::MIN, i64::MAX, i32::MIN.into(), i32::MAX.into()]).unwrap() as u64,
        _ => (random.choice([1i64, 1, -1]).unwrap() << random.u32(..63)) as u64,
    }
}

fn float(random: &mut Rng) -> [u8; 4] {
    (random.choice(FLOATS).unwrap() * random.choice([1.0, 1.0, -1.0, 0.3]).unwrap()).to_le_bytes()
}

/// The values that a model's nodes read and write.
fn names(model: &mut Vec<Field>) -> Vec<Vec<u8>> {
    let mut names = Vec::new();
    wire::for_each_message(model, &mut Vec::new(), &mut |path, fields| {
        for field in fields.iter().filter(|field| field.tag <= 2 && matches!(path, [7, 1] | [2])) {
            if let Value::Bytes(name) = &field.value {
                names.push(name.clone());
            }
        }
    });
    names
}

/// Calls `edit` with a random field among those that `fit`, as its message and its position there.
fn with_field<T>(
    model: &mut Vec<Field>,
    random: &mut Rng,
    fits: impl Fn(&[u32], &Field) -> bool,
    mut edit: impl FnMut(&[u32], &mut Vec<Field>, usize, &mut Rng) -> T,
) -> Option<T> {
    let mut count = 0;
    wire::for_each_message(model, &mut Vec::new(), &mut |path, fields| {
        count += fields.iter().filter(|field| fits(path, field)).count();
    });
    let (chosen, mut seen, mut result) = (random.choice(0..count)?, 0, None);
    wire::for_each_message(model, &mut Vec::new(), &mut |path, fields| {
        let found = (0..fields.len()).filter(|&at| fits(path, &fields[at])).find(|_| {
            seen += 1;
            seen == chosen + 1
        });
        result = found.map(|at| edit(path, fields, at, random)).or(result.take());
    });
    result
}

fn store(model: &[Field], out: &mut [u8]) -> Option<usize> {
    let bytes = wire::encode(model);
    out.get_mut(..bytes.len())?.copy_from_slice(&bytes);
    Some(bytes.len())
}
