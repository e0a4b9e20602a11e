//! What a command has to say beside its result.

/// Lines for standard error, which are printed only if the command has a result.
#[derive(Default)]
pub(crate) struct Remarks {
    /// The result may not be what the user meant.
    pub warnings: Vec<String>,
    /// The command did something that the user should know about.
    pub notes: Vec<String>,
    /// The result is printed, but shows that a check has failed.
    pub failure: Option<String>,
}

/// Adds a note, unless an earlier file of the batch led to the same one.
pub(crate) fn note_once(notes: &mut Vec<String>, note: String) {
    if !notes.contains(&note) {
        notes.push(note);
    }
}

/// An error and its causes, less those that an earlier message already quotes.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    error.chain().skip(1).fold(error.to_string(), |message, cause| {
        let cause = cause.to_string();
        if message.contains(&cause) { message } else { format!("{message}: {cause}") }
    })
}
