//! A small cache that threads share. It has no lock, which a forked child could inherit held.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::ArcSwap;

use crate::error::Result;

/// The most recently used entries.
pub(super) struct Cache<T> {
    capacity: usize,
    entries: ArcSwap<Vec<Arc<Entry<T>>>>,
    /// Advances whenever another entry is used than the last time.
    clock: AtomicUsize,
}

struct Entry<T> {
    value: Arc<T>,
    last_use: AtomicUsize,
}

impl<T> Cache<T> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, entries: ArcSwap::default(), clock: AtomicUsize::new(0) }
    }

    /// An entry that `serves`, or else a new one. Other threads do not wait while it is made.
    pub(super) fn find_or_make(
        &self,
        serves: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        if let Some(entry) = self.entries.load().iter().rfind(|entry| serves(&entry.value)) {
            if entry.last_use.load(Ordering::Relaxed) != self.clock.load(Ordering::Relaxed) {
                entry.last_use.store(self.tick(), Ordering::Relaxed);
            }
            return Ok(Arc::clone(&entry.value));
        }

        let value = Arc::new(make()?);
        let entry = Arc::new(Entry { value: Arc::clone(&value), last_use: self.tick().into() });
        self.entries.rcu(|entries| {
            let mut entries = Vec::clone(entries);
            // Threads that missed at the same time must not push other entries out with copies.
            if !entries.iter().any(|entry| serves(&entry.value)) {
                let last_use = |&index: &usize| entries[index].last_use.load(Ordering::Relaxed);
                if entries.len() == self.capacity
                    && let Some(oldest) = (0..self.capacity).min_by_key(last_use)
                {
                    entries.remove(oldest);
                }
                entries.push(Arc::clone(&entry));
            }
            entries
        });
        Ok(value)
    }

    fn tick(&self) -> usize {
        self.clock.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entry_goes() {
        let (cache, mut made) = (Cache::<u8>::new(2), Vec::new());
        for key in [1, 2, 1, 3, 1, 2] {
            let make = || {
                made.push(key);
                Ok(key)
            };
            assert_eq!(*cache.find_or_make(|&entry| entry == key, make).unwrap(), key);
        }
        assert_eq!(made, [1, 2, 3, 2]);
    }
}
