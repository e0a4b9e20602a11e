//! What a file may ask for. Each limit is far above real use, and `docs/limits.md` states it.

#[cfg(target_os = "linux")]
mod machine;
#[cfg(not(target_os = "linux"))]
mod machine {
    pub(super) fn memory_bytes() -> Option<usize> {
        None
    }

    pub(crate) fn free_address_space() -> Option<usize> {
        None
    }
}
mod memory;

pub(crate) use self::machine::free_address_space;
pub(crate) use self::memory::Memory;

/// How deep messages may nest, since reading them recurses. Protobuf's parsers have the same limit.
pub(crate) const MAX_NESTING: usize = 100;

/// The axes of a tensor. NumPy has the same limit.
pub(crate) const MAX_RANK: usize = 64;

/// The nodes, tensors, attributes and names of a graph, together. Two bytes of a file can declare
/// one, which then takes a hundred times as much memory.
pub(crate) const MAX_PARTS: usize = 1 << 21;

/// The inputs of a graph, its outputs, and the outputs of one node. Runs search these lists.
pub(crate) const MAX_TERMINALS: usize = 1 << 14;

/// The product of an empty tensor's other sizes. It takes no memory, so nothing else bounds a loop
/// along them.
pub(crate) const MAX_EMPTY_SPAN: usize = 1 << 28;

/// How many times a pool or a normalization may read each element. Its window has no weights, so
/// nothing else bounds the work.
pub(crate) const MAX_OVERLAP: usize = 1 << 12;
