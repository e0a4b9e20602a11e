//! Running a chat template, with what transformers gives one.
//!
//! A template is a stranger's program. It has no loader, so it reads no file, and its fuel bounds
//! both its time and its memory.

use std::fmt::Write;
use std::{panic, thread};

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind as Fault, Value, context};
use minijinja_contrib::pycompat;

use super::bounds::{self, STACK_BYTES};
use super::json::tojson;
use crate::error::{Error, ErrorKind, Result, bail, ensure};

/// Each unit pays for one instruction or 64 bytes. Real templates take a few hundred for a message.
const BASE_FUEL: u64 = 500_000;

/// What a template may write, beside a few copies of the messages.
const BASE_OUTPUT_BYTES: usize = 1 << 20;

/// Runs the template on `messages`, which are roles and contents, with more `variables`.
pub(super) fn render(
    source: &str,
    messages: &[(&str, String)],
    variables: &[(&'static str, String)],
) -> Result<String> {
    let bytes: usize = messages.iter().map(|(role, content)| role.len() + content.len()).sum();
    let mut environment = environment().map_err(failed)?;
    environment.set_fuel(Some(fuel(messages.len() as u64, bytes as u64)));
    for (name, text) in variables {
        environment.add_global(*name, text);
    }
    let message = |(role, content): &(&str, String)| context! { role => *role, content };
    let variables = context! {
        messages => Value::from_iter(messages.iter().map(message)),
        add_generation_prompt => true,
        tools => (),
        documents => (),
    };
    let source = without_generation_tags(source);
    let text = with_stack(|| bounds::render(environment, &source, variables).map_err(failed))?;
    let limit = BASE_OUTPUT_BYTES + 8 * bytes + 1024 * messages.len();
    let len = text.len();
    ensure!(len <= limit, Format, "the chat template wrote {len} bytes, but the limit is {limit}");
    Ok(text)
}

/// The caller's own stack may be small.
fn with_stack(work: impl FnOnce() -> Result<String> + Send) -> Result<String> {
    let builder = thread::Builder::new().stack_size(STACK_BYTES);
    thread::scope(|scope| match builder.spawn_scoped(scope, work) {
        Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
        Err(cause) => bail!(Memory, "cannot start a thread for the chat template: {cause}"),
    })
}

/// For each message, a template may look at all the others, and copy all the text so far.
fn fuel(messages: u64, bytes: u64) -> u64 {
    BASE_FUEL.saturating_add((messages + 16).saturating_mul(1000 + 32 * messages + bytes / 16))
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        if let ("format", Some(pattern)) = (method, value.as_str()) {
            bounds::check_pattern(pattern)?;
        }
        pycompat::unknown_method_callback(state, value, method, arguments)
    });
    environment.add_filter("tojson", tojson);
    // Templates ask this of `tools`, and Jinja says that none is not.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    Ok(environment)
}

/// These tags of transformers only mark the assistant's text for training.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_owned();
    for open in ["{% ", "{%- "] {
        for (tag, stand_in) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
            source = source.replace(&[open, tag].concat(), &[open, stand_in].concat());
        }
    }
    source
}

/// The source of an error that the template raised itself.
#[derive(Debug)]
struct Refusal;

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("raised by the template")
    }
}

impl std::error::Error for Refusal {}

fn raise_exception(message: String) -> Result<Value, minijinja::Error> {
    Err(minijinja::Error::new(Fault::InvalidOperation, message).with_source(Refusal))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Utc::now().format(format)).map(|()| text).map_err(|_| {
        minijinja::Error::new(
            Fault::InvalidOperation,
            format!("{format:?} is no format for a date"),
        )
    })
}

fn failed(error: minijinja::Error) -> Error {
    if std::error::Error::source(&error).is_some_and(|source| source.is::<Refusal>()) {
        let reason = error.detail().unwrap_or_default();
        return Error::new(ErrorKind::Value, format!("the chat template refuses: {reason}"));
    }
    let message = match error.kind() {
        Fault::OutOfFuel => "the chat template takes too many steps or too much memory".into(),
        _ => format!("the chat template failed: {error}"),
    };
    Error::new(ErrorKind::Format, message)
}
