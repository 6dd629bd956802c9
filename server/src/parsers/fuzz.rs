//! Random answers, cut at random. `PROPTEST_CASES` sets how many.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use super::tests::streamed;
use super::*;

/// Markers, their halves, and the makings of a call. Random characters would never get past the first state.
const SCRAPS: &[&str] = &[
    THINK_OPEN,
    THINK_CLOSE,
    CALL_OPEN,
    CALL_OPEN,
    CALL_CLOSE,
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {",
    "<tool_call>{\"arguments\": ",
    "{\"name\": \"g\"",
    ", \"name\": \"h\"}",
    "\"arguments\":",
    "<",
    "</t",
    "<tool_",
    "call>",
    "hink>",
    "{",
    "}",
    "}}",
    "\"",
    "\\",
    ",",
    "null",
    " ",
    "\n",
    "\n\n",
    "\u{3000}",
    "a",
    "é",
    "🔥",
];

fn scraps(most: usize) -> impl Strategy<Value = String> {
    vec(select(SCRAPS), 0..most).prop_map(|scraps| scraps.concat())
}

fn thinking() -> impl Strategy<Value = Thinking> {
    select(&[Thinking::Possible, Thinking::Begun, Thinking::Over][..])
}

/// Cuts off a piece of each length in turn, in characters, and leaves the rest whole.
fn cut<'a>(mut text: &'a str, lengths: &[usize]) -> Vec<&'a str> {
    let mut pieces = Vec::new();
    for &length in lengths {
        let piece;
        (piece, text) = text.split_at(text.char_indices().nth(length).map_or(text.len(), |(at, _)| at));
        pieces.push(piece);
    }
    pieces.push(text);
    pieces
}

fn lengths() -> impl Strategy<Value = Vec<usize>> {
    vec(0..7_usize, 0..80)
}

proptest! {
    #[test]
    fn fuzzed_text_is_sorted_alike_wherever_it_is_cut(
        text in scraps(16),
        thinking in thinking(),
        most_calls in 0..4_usize,
        lengths in lengths(),
    ) {
        let parser = Parser::new(thinking, true, most_calls);
        let whole = streamed(parser.clone(), &[&text]);
        prop_assert_eq!(&streamed(parser.clone(), &cut(&text, &lengths)), &whole);
        prop_assert_eq!(&streamed(parser, &text.split("").collect::<Vec<_>>()), &whole);
        prop_assert!(whole.calls.len() <= most_calls);
    }

    #[test]
    fn fuzzed_text_without_a_call_loses_nothing_but_the_marks_of_its_thought(
        text in scraps(16),
        thinking in thinking(),
        lengths in lengths(),
    ) {
        let parts = streamed(Parser::new(thinking, true, usize::MAX), &cut(&text, &lengths));
        let opened = match thinking {
            Thinking::Possible => text.trim_start().strip_prefix(THINK_OPEN).map(|rest| rest.trim_start_matches('\n')),
            Thinking::Begun => Some(text.as_str()),
            Thinking::Over => None,
        };
        let (thought, answer) = match opened.map(|rest| (rest, rest.split_once(THINK_CLOSE))) {
            Some((_, Some((thought, answer)))) => (thought.trim_end_matches('\n'), answer.trim_start_matches('\n')),
            Some((thought, None)) => (thought, ""),
            None => ("", text.as_str()),
        };
        prop_assert_eq!(parts.reasoning, thought);
        prop_assert!(!parts.calls.is_empty() || parts.content == answer, "{:?}", parts.content);
    }

    #[test]
    fn fuzzed_calls_come_back_whatever_their_strings_hold(
        calls in vec((scraps(3), scraps(6), any::<bool>()), 1..4),
        lengths in lengths(),
    ) {
        let (mut text, mut expected) = ("Wait.".to_owned(), Vec::new());
        for (index, (name, value, name_is_first)) in calls.into_iter().enumerate() {
            let arguments = json!({&value: [value]});
            let call = match name_is_first {
                true => json!({"name": name, "arguments": arguments}),
                false => json!({"arguments": arguments, "name": name}),
            };
            text += &format!("\n{CALL_OPEN}\n{call}\n{CALL_CLOSE}");
            expected.push(Call { index, name: Some(name), arguments: arguments.to_string() });
        }
        let parts = streamed(Parser::new(Thinking::Over, true, usize::MAX), &cut(&text, &lengths));
        prop_assert_eq!(parts, Parts { reasoning: String::new(), content: "Wait.".into(), calls: expected });
    }
}
