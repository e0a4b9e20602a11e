//! Reads a net in protobuf's text format. Fields that the importer has no use for are skipped.

use super::proto::{Argument, NetDef, OperatorDef};
use super::scanner::Scanner;
use crate::error::Result;
use crate::limits::MAX_NESTING;

pub(super) fn parse(text: &[u8]) -> Result<NetDef> {
    let mut net = NetDef::default();
    fields(&mut Scanner::new(text), None, &mut |text, name| {
        match name {
            "name" => net.name = text.string()?,
            "op" => net.op.push(operator(text)?),
            "external_input" => net.external_input.push(text.string()?),
            "external_output" => net.external_output.push(text.string()?),
            _ => skip(text, 0)?,
        }
        Ok(())
    })?;
    Ok(net)
}

fn operator(text: &mut Scanner) -> Result<OperatorDef> {
    let mut op = OperatorDef::default();
    message(text, &mut |text, name| {
        match name {
            "input" => op.input.push(text.string()?),
            "output" => op.output.push(text.string()?),
            "name" => op.name = text.string()?,
            "type" => op.kind = text.string()?,
            "engine" => op.engine = text.bytes()?.into(),
            "arg" => op.arg.push(argument(text)?),
            _ => skip(text, 1)?,
        }
        Ok(())
    })?;
    Ok(op)
}

fn argument(text: &mut Scanner) -> Result<Argument> {
    let mut arg = Argument::default();
    message(text, &mut |text, name| {
        match name {
            "name" => arg.name = text.string()?,
            "f" => arg.f = Some(text.float()?),
            "i" => arg.i = Some(text.integer()?),
            "s" => arg.s = Some(text.bytes()?.into()),
            "floats" => arg.floats.push(text.float()?),
            "ints" => arg.ints.push(text.integer()?),
            "strings" => arg.strings.push(text.bytes()?.into()),
            _ => skip(text, 2)?,
        }
        Ok(())
    })?;
    Ok(arg)
}

/// Reads one value of the field with the given name.
type ReadValue<'a> = &'a mut dyn FnMut(&mut Scanner, &str) -> Result<()>;

fn message(text: &mut Scanner, read: ReadValue) -> Result<()> {
    text.count_part()?;
    if text.eat(b'<') {
        return fields(text, Some(b'>'), read);
    }
    text.expect(b'{')?;
    fields(text, Some(b'}'), read)
}

/// Reads fields up to the `closing` bracket, or without one to the end of the text.
fn fields(text: &mut Scanner, closing: Option<u8>, read: ReadValue) -> Result<()> {
    while text.peek() != closing && text.peek().is_some() {
        let name = field_name(text)?;
        if !matches!(text.peek(), Some(b'{' | b'<' | b'[')) {
            text.expect(b':')?;
        }
        if !text.eat(b'[') {
            read(text, name)?;
        } else if !text.eat(b']') {
            read(text, name)?;
            while text.eat(b',') {
                read(text, name)?;
            }
            text.expect(b']')?;
        }
        let _has_separator = text.eat(b',') || text.eat(b';');
    }
    closing.map_or(Ok(()), |closing| text.expect(closing))
}

/// The name of an extension, which is in brackets, counts as empty.
fn field_name<'a>(text: &mut Scanner<'a>) -> Result<&'a str> {
    if !text.eat(b'[') {
        return text.word("a field's name");
    }
    while !text.eat(b']') {
        text.word("an extension's name")?;
        text.eat(b'/');
    }
    Ok("")
}

/// Passes over a value that is inside `depth` messages.
fn skip(text: &mut Scanner, depth: usize) -> Result<()> {
    match text.peek() {
        Some(b'{' | b'<') if depth == MAX_NESTING => {
            Err(text.error(format_args!("messages are nested more than {MAX_NESTING} deep")))
        }
        Some(b'{' | b'<') => message(text, &mut |text, _| skip(text, depth + 1)),
        _ if text.is_at_string() => text.bytes().map(drop),
        _ => {
            text.eat(b'-');
            text.word("a value").map(drop)
        }
    }
}
