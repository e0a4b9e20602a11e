//! A small cache that threads share.

use std::sync::{Arc, Mutex};

use crate::context::lock;
use crate::error::Result;

/// The `CAPACITY` most recently used entries.
pub(super) struct Cache<T, const CAPACITY: usize>(Mutex<Vec<Arc<T>>>);

impl<T, const CAPACITY: usize> Cache<T, CAPACITY> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// An entry that `serves`, or else a new one. Other threads do not wait while it is made.
    pub(super) fn find_or_make(
        &self,
        serves: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut entries = lock(&self.0);
        if let Some(index) = entries.iter().rposition(|entry| serves(entry)) {
            let entry = Arc::clone(&entries[index]);
            entries[index..].rotate_left(1);
            return Ok(entry);
        }
        drop(entries);

        let entry = Arc::new(make()?);
        let mut entries = lock(&self.0);
        if entries.len() == CAPACITY {
            entries.remove(0);
        }
        entries.push(Arc::clone(&entry));
        Ok(entry)
    }
}
