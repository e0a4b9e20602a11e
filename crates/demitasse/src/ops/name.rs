//! The default name of an operator or a function.

/// The name of a type, without its path.
pub(super) fn short_type_name<T: ?Sized>() -> &'static str {
    let path = std::any::type_name::<T>();
    path.rsplit("::").next().unwrap_or(path)
}
