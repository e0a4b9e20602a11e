//! From tokens' bytes to text that is safe to show: whole characters, and no part of a stop string.

pub(super) struct TextStream {
    stops: Vec<String>,
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
    /// Text that may turn out to begin a stop string.
    held: String,
    has_stopped: bool,
}

impl TextStream {
    pub(super) fn new(stops: Vec<String>) -> Self {
        Self { stops, partial: Vec::new(), held: String::new(), has_stopped: false }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// The text that `bytes` settle.
    pub(super) fn push(&mut self, bytes: &[u8]) -> String {
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if is_unfinished { tail.len() } else { 0 };
        self.held += &String::from_utf8_lossy(&self.partial[..whole]);
        self.partial.drain(..whole);

        if let Some(at) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.has_stopped = true;
            self.held.truncate(at);
            return self.finish();
        }
        let may_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let settled = self.held.char_indices().map(|(at, _)| at).find(may_stop);
        self.held.drain(..settled.unwrap_or(self.held.len())).collect()
    }

    /// The text that was held back. A character that was cut short is left out.
    pub(super) fn finish(&mut self) -> String {
        self.partial.clear();
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn streamed(bytes: &[u8], step: usize, stops: &[&str]) -> String {
        let mut stream = TextStream::new(stops.iter().map(|&stop| stop.into()).collect());
        let mut text = String::new();
        for piece in bytes.chunks(step) {
            text += &stream.push(piece);
            if stream.has_stopped() {
                break;
            }
        }
        text + &stream.finish()
    }

    #[test]
    fn the_text_does_not_depend_on_where_tokens_end() {
        let text = "naïve 日本語 🙂 ababac END more";
        for step in 1..=text.len() {
            let until = |stops: &[&str]| streamed(text.as_bytes(), step, stops);
            assert_eq!(until(&[]), text);
            assert_eq!(until(&["more!", "日本人"]), text);
            assert_eq!(until(&["END", "abac"]), "naïve 日本語 🙂 ab");
            assert_eq!(until(&["語 🙂"]), "naïve 日本");
            assert_eq!(streamed(b"a\xff\xe6\x97b\xe6\x97", step, &[]), "a\u{fffd}\u{fffd}b");
        }
    }

    #[test]
    fn text_is_held_only_while_it_may_begin_a_stop() {
        let mut stream = TextStream::new(vec!["END".into()]);
        let given = ["an E", "N", "E", "x"].map(|piece| stream.push(piece.as_bytes()));
        assert_eq!(given, ["an ", "", "EN", "Ex"]);
    }
}
