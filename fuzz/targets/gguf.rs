//! The reader of GGUF files, the architectures that are built from them, and a few tokens.

#![no_main]

use demitasse::{Logits, Options, RunOptions};
use demitasse_fuzz::{MAX_MEMORY, scratch_file};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let path = scratch_file("model.gguf");
    std::fs::write(&path, file).unwrap();
    let options = Options::new().threads(1).max_memory(MAX_MEMORY);
    let Ok(model) = options.load_language_model(path) else { return };
    let (mut session, last) = (model.session(), model.vocabulary_size() as u32 - 1);
    let Ok(all) = session.feed_with(&[0, last, 0], Logits::All, RunOptions::new()) else {
        return assert!(session.is_empty(), "a refused feed leaves the session as it was");
    };
    session.rewind(2).unwrap();
    if let Ok(again) = session.feed(&[0]) {
        let (all, again) = (all.as_slice::<f32>().unwrap(), again.as_slice::<f32>().unwrap());
        let same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
        let before = &all[2 * again.len()..];
        assert!(before.iter().zip(again).all(same), "logits do not depend on how tokens are fed");
    }
});
