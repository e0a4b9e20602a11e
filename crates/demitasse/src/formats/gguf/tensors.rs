//! A model's tensors, which are read one at a time and packed as they come.
//!
//! Nothing is mapped: packing needs a copy anyway, and a mapped file that shrinks kills the process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use demitasse_kernels::{Order, Part, QuantMatrix, Row};

use super::types::{I2_S, I2_S_TRAILER, Type};
use crate::context::{Context, lock};
use crate::error::{Error, Result, bail, ensure};
use crate::limits::Memory;

/// How much is read at once. It stays in the cache until it is packed.
const CHUNK_BYTES: usize = 256 << 10;

/// The tensors of a GGUF file that have one type.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorGroup {
    /// The type, such as `Q4_K`.
    pub name: &'static str,
    /// How many tensors have it.
    pub tensors: usize,
    /// How many weights they have.
    pub weights: usize,
    /// Their size in the file.
    pub bytes: usize,
}

/// One of a model's files.
#[derive(Debug)]
pub(super) struct DataFile {
    path: PathBuf,
    file: Mutex<File>,
}

impl DataFile {
    pub(super) fn new(path: &Path, file: File) -> Arc<Self> {
        Arc::new(Self { path: path.into(), file: Mutex::new(file) })
    }

    fn read(&self, at: u64, out: &mut [u8]) -> Result<()> {
        let mut file = lock(&self.file);
        (file.seek(SeekFrom::Start(at)).and_then(|_| file.read_exact(out)))
            .map_err(|cause| Error::io("read", &self.path, cause))
    }
}

/// The tensors that have not been taken yet.
#[derive(Debug, Default)]
pub(crate) struct Tensors(BTreeMap<String, Stored>);

impl Tensors {
    pub(super) fn add(&mut self, tensor: Stored) -> Result<()> {
        match self.0.insert(tensor.name.clone(), tensor) {
            Some(Stored { name, .. }) => bail!(Format, "the tensor {name:?} occurs twice"),
            None => Ok(()),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.0.get(name).map(|tensor| &tensor.shape[..])
    }

    /// Takes a tensor, if there is one with this name. It must have this shape, but for axes of size 1.
    pub(crate) fn take(&mut self, name: &str, shape: &[usize]) -> Result<Option<Stored>> {
        let Some(tensor) = self.0.remove(name) else { return Ok(None) };
        let is_long = |size: &&usize| **size != 1;
        ensure!(
            tensor.shape.iter().filter(is_long).eq(shape.iter().filter(is_long))
                && shape.last().is_some_and(|len| len.is_multiple_of(tensor.kind.weights)),
            Format,
            "tensor {name:?} has shape {:?}, but by the metadata it must have {shape:?}",
            tensor.shape
        );
        Ok(Some(Stored { shape: shape.into(), ..tensor }))
    }

    pub(crate) fn require(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        match self.take(name, shape)? {
            Some(tensor) => Ok(tensor),
            None => bail!(Format, "the file lacks the tensor {name:?}"),
        }
    }

    /// Forgets the tensors whose names start so.
    pub(crate) fn skip(&mut self, prefix: &str) {
        self.0.retain(|name, _| !name.starts_with(prefix));
    }

    /// The largest first.
    pub(crate) fn groups(&self) -> Vec<TensorGroup> {
        let mut groups = BTreeMap::new();
        for tensor in self.0.values() {
            let name = tensor.kind.name;
            let group = groups.entry(name).or_insert(TensorGroup {
                name,
                tensors: 0,
                weights: 0,
                bytes: 0,
            });
            group.tensors += 1;
            group.weights += tensor.shape.iter().product::<usize>();
            group.bytes += tensor.size as usize;
        }
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|group| std::cmp::Reverse(group.bytes));
        groups
    }
}

/// A tensor that lies within its file.
#[derive(Debug)]
pub(crate) struct Stored {
    pub name: String,
    pub shape: Vec<usize>,
    pub(super) kind: &'static Type,
    pub(super) file: Arc<DataFile>,
    pub(super) first: u64,
    pub(super) size: u64,
}

impl Stored {
    pub(crate) fn has_type_of(&self, other: &Self) -> bool {
        self.kind.number == other.kind.number
    }

    pub(crate) fn is_float32(&self) -> bool {
        self.kind.coding.is_none()
    }

    /// The rows and the columns.
    fn dims(&self) -> [usize; 2] {
        let (&columns, rows) = self.shape.split_last().expect("a tensor is taken with a shape");
        [rows.iter().product(), columns]
    }

    /// The values, whatever the type. Their memory is checked, and left for their holder to count.
    pub(crate) fn floats(&self, cx: Context) -> Result<Vec<f32>> {
        let ([rows, columns], what) = (self.dims(), format_args!("tensor {:?}", self.name));
        cx.memory.check((rows * columns).saturating_mul(size_of::<f32>()), what)?;
        let (mut values, mut reader) = (vec![0.0; rows * columns], RowReader::new(self, 0..rows)?);
        let mut room = self.kind.coding.as_ref().map(|own| (Row::new(&own.scheme, columns), own));
        for out in values.chunks_mut(columns) {
            if let Some((row, coding)) = &mut room {
                reader.unpack(cx, row)?;
                row.decode(&coding.scheme, out);
            } else {
                let floats = reader.next(cx)?.as_chunks().0;
                out.iter_mut()
                    .zip(floats)
                    .for_each(|(out, &bytes)| *out = f32::from_le_bytes(bytes));
            }
        }
        check_finite(std::slice::from_ref(self), demitasse_kernels::largest_magnitude(&values))?;
        Ok(values)
    }

    /// Packs the rows of some matrices, one after another. They have one type, which is not float32, and
    /// one length of row.
    pub(crate) fn pack(
        cx: Context,
        memory: &mut Memory,
        stack: &[Self],
        order: Order,
    ) -> Result<QuantMatrix> {
        let first = &stack[0];
        let scheme = &first.kind.coding.as_ref().expect("the type has codes").scheme;
        let shape = [stack.iter().map(|tensor| tensor.dims()[0]).sum(), first.dims()[1]];
        let what = format_args!("tensor {:?}", first.name);
        memory.take(QuantMatrix::bytes_for(shape, scheme, order), what)?;

        let fill = |part: Part| {
            let (mut readers, mut first) = (Vec::new(), 0);
            for tensor in stack {
                let (wanted, len) = (part.rows(), tensor.dims()[0]);
                let [start, end] =
                    [wanted.start, wanted.end].map(|row| row.clamp(first, first + len) - first);
                readers.push(RowReader::new(tensor, start..end)?);
                first += len;
            }
            part.fill(|_, row| {
                let reader = readers.iter_mut().find(|reader| reader.rows_left > 0);
                reader.expect("each row is in some tensor").unpack(cx, row)
            })
        };
        let cx = cx.sized_for(shape[0] * shape[1]);
        let matrix = QuantMatrix::from_parts(shape, scheme.clone(), order, cx.threads, |parts| {
            let failure = Mutex::new(None);
            cx.for_each(parts.into_iter(), |part| {
                _ = fill(part).map_err(|error| *lock(&failure) = Some(error))
            });
            lock(&failure).take().map_or(Ok(()), Err)
        })?;
        check_finite(stack, matrix.bound()).map(|()| matrix)
    }
}

fn check_finite(stack: &[Stored], bound: f32) -> Result<()> {
    let names = || Vec::from_iter(stack.iter().map(|tensor| format!("{:?}", tensor.name)));
    ensure!(
        bound.is_finite(),
        Format,
        "tensor {} has a weight that is NaN or infinite, so the file is damaged",
        names().join(" or ")
    );
    Ok(())
}

/// Reads some rows of a tensor in order.
struct RowReader<'a> {
    tensor: &'a Stored,
    row_bytes: usize,
    rows_left: usize,
    /// The scale of the whole tensor, if its type has one.
    scale: Option<f32>,
    chunk: Vec<u8>,
    /// The next row's place in the chunk, and the next chunk's in the file.
    in_chunk: usize,
    in_file: u64,
}

impl<'a> RowReader<'a> {
    fn new(tensor: &'a Stored, rows: Range<usize>) -> Result<Self> {
        let ([_, columns], Stored { kind, file, first, size, .. }) = (tensor.dims(), tensor);
        let mut scale = None;
        if kind.number == I2_S {
            let mut bytes = [0; 4];
            file.read(first + size - I2_S_TRAILER as u64, &mut bytes)?;
            scale = Some(f32::from_le_bytes(bytes));
        }
        let row_bytes = columns / kind.weights * kind.bytes;
        Ok(Self {
            tensor,
            row_bytes,
            rows_left: rows.len(),
            scale,
            chunk: Vec::new(),
            in_chunk: 0,
            in_file: first + (rows.start * row_bytes) as u64,
        })
    }

    fn next(&mut self, cx: Context) -> Result<&[u8]> {
        if self.in_chunk == self.chunk.len() {
            cx.check_stop()?;
            let rows = CHUNK_BYTES.div_ceil(self.row_bytes).min(self.rows_left);
            self.chunk.resize(rows * self.row_bytes, 0);
            self.tensor.file.read(self.in_file, &mut self.chunk)?;
            (self.in_chunk, self.in_file) = (0, self.in_file + self.chunk.len() as u64);
        }
        (self.in_chunk, self.rows_left) = (self.in_chunk + self.row_bytes, self.rows_left - 1);
        Ok(&self.chunk[self.in_chunk - self.row_bytes..self.in_chunk])
    }

    fn unpack(&mut self, cx: Context, row: &mut Row) -> Result<()> {
        let coding = self.tensor.kind.coding.as_ref().expect("the type has codes");
        (coding.unpack)(self.next(cx)?, row);
        self.scale.inspect(|&scale| row.scales.fill(scale));
        Ok(())
    }
}
