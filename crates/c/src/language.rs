//! GGUF language models: tokens in, logits out.

use std::ffi::c_char;

use engine::{LanguageModel, Logits, RunOptions, Session, Tensor};

use crate::options::DemitasseOptions;
use crate::pointers::{exclusive, free, give, slice, store, text};
use crate::status::{guard, invalid, DemitasseStatus};

/// The weights of a language model. Several threads may use it at once, each with its own session.
pub struct DemitasseLanguageModel {
    model: LanguageModel,
    run_options: RunOptions<'static>,
}

/// One sequence of tokens, and its cache. One thread may use it at a time.
pub struct DemitasseSession {
    session: Session,
    run_options: RunOptions<'static>,
    /// Those of the last token, if it came from the latest feed.
    logits: Option<Tensor>,
}

/// Loads a GGUF file, or the first of its parts, into `*model`. A failure leaves `NULL` there.
/// `options` may be `NULL`, for the defaults.
///
/// # Safety
///
/// `path` is a string, in UTF-8, `options` has not been freed, and `model` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_language_load(
    path: *const c_char,
    options: *const DemitasseOptions,
    model: *mut *mut DemitasseLanguageModel,
) -> DemitasseStatus {
    let defaults = DemitasseOptions::default();
    // SAFETY: the caller vouches for all three pointers.
    guard(|| unsafe {
        give(model, "model", || {
            let options =
                if options.is_null() { &defaults } else { &slice(options, 1, "options")?[0] };
            let model = options.resolve().load_language_model(text(path, "path")?)?;
            Ok(DemitasseLanguageModel { model, run_options: options.for_runs() })
        })
    })
}

/// Gives the number of tokens in the vocabulary, and the most that a session may hold.
///
/// # Safety
///
/// `model` has not been freed, and `vocabulary_size` and `context` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_language_sizes(
    model: *const DemitasseLanguageModel,
    vocabulary_size: *mut usize,
    context: *mut usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for all three pointers.
    guard(|| unsafe {
        let model = &slice(model, 1, "model")?[0].model;
        store(vocabulary_size, model.vocabulary_size(), "vocabulary_size")?;
        store(context, model.context(), "context")
    })
}

/// Frees a language model. Its weights and threads last until its sessions are freed too. As with
/// `free`, `NULL` is ignored.
///
/// # Safety
///
/// `model` comes from `demitasse_language_load`, and no call uses it now or later.
#[no_mangle]
pub unsafe extern "C" fn demitasse_language_free(model: *mut DemitasseLanguageModel) {
    // SAFETY: the caller gives it up.
    unsafe { free(model) }
}

/// Makes an empty session, in `*session`. A failure leaves `NULL` there.
///
/// # Safety
///
/// `model` has not been freed, and `session` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_session_new(
    model: *const DemitasseLanguageModel,
    session: *mut *mut DemitasseSession,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for both pointers.
    guard(|| unsafe {
        give(session, "session", || {
            let DemitasseLanguageModel { model, run_options } = &slice(model, 1, "model")?[0];
            Ok(DemitasseSession {
                session: model.session(),
                run_options: *run_options,
                logits: None,
            })
        })
    })
}

/// Appends `count` tokens, and computes the last one's logits. After a failure, the session and its
/// logits are as they were.
///
/// # Safety
///
/// `session` has not been freed, and no other call is using it. `tokens` has `count` items.
#[no_mangle]
pub unsafe extern "C" fn demitasse_session_feed(
    session: *mut DemitasseSession,
    tokens: *const u32,
    count: usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for both pointers.
    guard(|| unsafe {
        let DemitasseSession { session, run_options, logits } = exclusive(session, "session")?;
        let tokens = slice(tokens, count, "tokens")?;
        *logits = Some(session.feed_with(tokens, Logits::Last, *run_options)?);
        Ok(())
    })
}

/// Gives the logits of the latest feed, which predict the next token, and their number. They last
/// until the session is fed, rewound or freed.
///
/// # Safety
///
/// `session` has not been freed, and `logits` and `count` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_session_logits(
    session: *const DemitasseSession,
    logits: *mut *const f32,
    count: *mut usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for all three pointers.
    guard(|| unsafe {
        let Some(tensor) = &slice(session, 1, "session")?[0].logits else {
            return Err(invalid(
                "the session has not been fed since it was made or rewound".into(),
            ));
        };
        let values = tensor.as_slice::<f32>()?;
        store(logits, values.as_ptr(), "logits").and(store(count, values.len(), "count"))
    })
}

/// Gives the number of tokens in the session.
///
/// # Safety
///
/// `session` has not been freed, and `length` may be written to.
#[no_mangle]
pub unsafe extern "C" fn demitasse_session_length(
    session: *const DemitasseSession,
    length: *mut usize,
) -> DemitasseStatus {
    // SAFETY: the caller vouches for both pointers.
    guard(|| unsafe { store(length, slice(session, 1, "session")?[0].session.len(), "length") })
}

/// Keeps the first `length` tokens, and forgets the rest, and the logits.
///
/// # Safety
///
/// `session` has not been freed, and no other call is using it.
#[no_mangle]
pub unsafe extern "C" fn demitasse_session_rewind(
    session: *mut DemitasseSession,
    length: usize,
) -> DemitasseStatus {
    guard(|| {
        // SAFETY: the caller vouches for the pointer.
        let DemitasseSession { session, logits, .. } = unsafe { exclusive(session, "session") }?;
        session.rewind(length)?;
        *logits = None;
        Ok(())
    })
}

/// Frees a session. As with `free`, `NULL` is ignored.
///
/// # Safety
///
/// `session` comes from `demitasse_session_new`, and no call uses it now or later.
#[no_mangle]
pub unsafe extern "C" fn demitasse_session_free(session: *mut DemitasseSession) {
    // SAFETY: the caller gives it up.
    unsafe { free(session) }
}
