//! The bounds on a chat template that fuel alone does not give.
//!
//! The engine recurses, without charge, to compile an expression and to print, compare or drop a
//! value. A few instructions can make a value that is very deep, that holds itself, or that repeats
//! its parts 2^64 times. So expressions are limited in length, and each list or map that a template
//! makes is replaced by a plain copy, which costs fuel for its whole size and has a limited depth.

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::value::{Kwargs, Tuple, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, functions};

/// Enough for all that the limits here allow, in an unoptimized build.
pub(super) const STACK_BYTES: usize = 16 << 20;

const MAX_SOURCE_BYTES: usize = 1 << 19;
const MAX_OPERATORS_IN_TAG: usize = 512;
/// Each nests within the one before.
const MAX_ELIFS: usize = 1024;
/// In the engine's units, of which a macro takes about five.
const MAX_RECURSION: usize = 100;
const MAX_DEPTH: usize = 16;
const MAX_FIELDS: usize = 8;

const NAME: &str = "template";
/// The name of the filter [`copied`].
const COPY: &str = "_copied";
/// The name of a variable that is 1.
const ONE: &str = "_one";

/// Runs a template within the bounds.
pub(super) fn render(
    mut environment: Environment,
    source: &str,
    variables: Value,
) -> Result<String, Error> {
    environment.set_recursion_limit(MAX_RECURSION);
    environment.add_filter(COPY, copied);
    environment.add_function("dict", |state: &State, base: Option<Value>, more: Kwargs| {
        copied(state, functions::dict(base, more)?)
    });
    environment.add_function("namespace", |state: &State, fields: Option<ValueOrKwargs>| {
        let fields = fields.map(|fields| copied(state, fields.into())).transpose()?;
        functions::namespace(fields.map(Into::into))
    });
    // Their time grows faster than their fuel.
    environment.remove_filter("pprint");
    environment.remove_global("debug");

    environment.add_global(ONE, 1);
    let source = &checked(source, &environment)?;
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&machinery::parse(source, NAME, environment.syntax().clone())?);
    let (mut code, blocks) = generator.finish();
    add_copies(&mut code);
    let mut text = String::new();
    let mut output = machinery::make_string_output(&mut text);
    machinery::eval(&environment, &code, variables, &blocks, &mut output, AutoEscape::None)?;
    drop(output);
    Ok(text)
}

/// The source, with a variable factor in each product. The compiler would otherwise work out an
/// expression such as `0 in [1] * 99999999`, for no fuel.
fn checked(source: &str, environment: &Environment) -> Result<String, Error> {
    limit(source.len(), MAX_SOURCE_BYTES, "bytes")?;
    let (mut operators, mut elifs, mut begins_argument) = (0, 0, false);
    let (mut edited, mut done) = (String::new(), 0);
    for token in machinery::tokenize(source, false, environment.syntax().clone()) {
        let (token, span) = token?;
        match token {
            Token::BlockStart | Token::VariableStart => operators = 0,
            Token::Ident("elif") => (elifs, operators) = (elifs + 1, operators + 1),
            // A long table of constants is flat.
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Comma | Token::Colon => {}
            Token::Mul if !begins_argument => {
                edited.extend([&source[done..span.end_offset as usize], ONE, "*"]);
                (done, operators) = (span.end_offset as usize, operators + 2);
            }
            _ => operators += 1,
        }
        begins_argument = matches!(token, Token::ParenOpen | Token::Comma);
        limit(operators, MAX_OPERATORS_IN_TAG, "names and operators in one tag")?;
        limit(elifs, MAX_ELIFS, "uses of elif")?;
    }
    Ok(edited + &source[done..])
}

/// Python's `format` pads and repeats its arguments before any fuel is charged.
pub(super) fn check_pattern(pattern: &str) -> Result<(), Error> {
    let fields = pattern.split('{').skip(1).map(|rest| rest.split('}').next().unwrap_or(rest));
    limit(fields.clone().count(), MAX_FIELDS, "fields in a format")?;
    limit(fields.filter(|field| field.contains(':')).count(), 0, "widths or precisions in a format")
}

fn limit(count: usize, most: usize, things: &str) -> Result<(), Error> {
    if count <= most {
        return Ok(());
    }
    Err(Error::new(ErrorKind::InvalidOperation, format!("there are more than {most} {things}")))
}

/// Jumps have absolute targets, so nothing can be inserted. An instruction that needs a copy moves to
/// the end, with a jump there and one back.
fn add_copies(code: &mut Instructions) {
    use Instruction::*;

    let copy = || ApplyFilter(COPY, Some(1), !0);
    let end = code.add(Jump(0));
    let mut next = end + 1;
    for at in 0..end {
        let detour = match code.get(at).cloned().expect("it is before the end") {
            store @ SetAttr(_) => vec![Swap, copy(), Swap, store],
            LoadConst(value) if value.as_object().is_some() && !value.is_kwargs() => {
                vec![LoadConst(value), copy()]
            }
            make @ (BuildList(_) | BuildTuple(_) | BuildMap(_) | Add | Mul | Slice
            | ApplyFilter(..)) => vec![make, copy()],
            _ => continue,
        };
        let line = code.get_line(at).unwrap_or_default() as u16;
        *code.get_mut(at).expect("it is before the end") = Jump(next);
        for instruction in detour.into_iter().chain([Jump(at + 1)]) {
            next = code.add_with_line(instruction, line) + 1;
        }
    }
    *code.get_mut(end).expect("it was added") = Jump(next);
}

fn copied(state: &State, value: Value) -> Result<Value, Error> {
    if value.as_object().is_some() { copy(state, value, 0) } else { Ok(value) }
}

fn copy(state: &State, value: Value, depth: usize) -> Result<Value, Error> {
    limit(depth, MAX_DEPTH, "levels in one value")?;
    state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
    let inner = |value| copy(state, value, depth + 1);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(inner).collect::<Result<Vec<_>, _>>()?;
            Ok(if value.is_tuple() { Tuple::from(items).into() } else { items.into() })
        }
        ValueKind::Map => {
            let pair = |key: Value| Ok((inner(key.clone())?, inner(value.get_item(&key)?)?));
            value.try_iter()?.map(pair).collect::<Result<Vec<_>, _>>().map(Value::from_pairs)
        }
        _ => Ok(value),
    }
}
