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
