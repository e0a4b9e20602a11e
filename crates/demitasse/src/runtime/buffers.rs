//! Memory that one step of a run has finished with, kept for a later step or run.

use std::sync::Arc;

use crate::error::Result;
use crate::limits::Memory;
use crate::tensor::{Storage, Tensor, TensorType, byte_count, reserve};

/// Every step searches the spares, so a very wide graph must not leave one for each of its nodes.
const MAX_SPARES: usize = 4096;

#[derive(Default)]
pub(super) struct Buffers {
    free: Vec<Spare>,
    /// Counts the buffers that are in use, on top of the weights.
    pub memory: Memory,
}

struct Spare {
    storage: Arc<Storage>,
    used_this_run: bool,
}

impl Buffers {
    /// A tensor with stale values.
    pub(super) fn take(&mut self, of: &TensorType) -> Result<Tensor> {
        let bytes = byte_count(of.dtype, &of.shape)?;
        // An output keeps its buffer, so a much larger one would be wasted on it.
        let fitting = bytes..=bytes.saturating_mul(4);
        let sizes =
            self.free.iter().map(|spare| (spare.storage.width(), spare.storage.bytes().len()));
        let fits = sizes
            .enumerate()
            .filter(|(_, (width, len))| *width == of.dtype.size() && fitting.contains(len));
        // Among equals, the one freed last is the most likely to be in the cache.
        match fits.rev().min_by_key(|&(_, (_, len))| len) {
            Some((index, _)) => {
                let storage = self.free.remove(index).storage;
                self.memory.add(storage.bytes().len());
                Ok(Tensor::with_storage(of.dtype, &of.shape, storage))
            }
            None => {
                reserve(&mut self.memory, of.dtype, &of.shape)?;
                if self.spare_bytes() > self.memory.room() {
                    self.free.clear();
                }
                Tensor::zeros(of.dtype, &of.shape)
            }
        }
    }

    pub(super) fn give(&mut self, tensor: Tensor) {
        if let Some(storage) = tensor.into_storage() {
            self.memory.give_back(storage.bytes().len());
            if self.free.len() < MAX_SPARES {
                self.free.push(Spare { storage, used_this_run: true });
            }
        }
    }

    pub(super) fn spare_bytes(&self) -> usize {
        self.free.iter().map(|spare| spare.storage.bytes().len()).sum()
    }

    /// Frees buffers that the run did not use, so that one large batch does not hold memory forever.
    pub(super) fn end_run(&mut self) {
        self.free.retain_mut(|spare| std::mem::take(&mut spare.used_this_run));
    }
}
