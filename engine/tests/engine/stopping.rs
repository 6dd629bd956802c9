//! Why answers end, and the text that they end with.

use rekindle_engine::{Finish, Request};

use crate::rig::{ask, engine, prompt};

const A: u32 = b'a' as u32;

/// A bias makes the model say `token` wherever it may, and "b" otherwise.
#[track_caller]
fn check(token: impl FnOnce(u32) -> u32, change: impl FnOnce(&mut Request), text: &str, tokens: usize, finish: Finish) {
    let engine = engine(|_| {});
    let mut request = Request::new(prompt(0, 4));
    request.sampling.logit_bias = vec![(token(engine.model().generation.eos_token_ids[0]), 100.0), (A + 1, 50.0)];
    request.stop.max_tokens = Some(5);
    change(&mut request);
    let answer = ask(&engine, &request);
    assert_eq!((answer.text().as_str(), answer.tokens.len()), (text, tokens));
    assert_eq!(answer.tokens[tokens - 1].finish, Some(finish));
}

#[test]
fn the_end_of_sequence_token_waits_for_min_tokens() {
    check(|eos| eos, |_| {}, "", 1, Finish::EndOfSequence);
    check(|eos| eos, |request| request.stop.min_tokens = 2, "bb", 3, Finish::EndOfSequence);
    check(|eos| eos, |request| request.stop.min_tokens = 5, "bbbbb", 5, Finish::Length);
}

#[test]
fn an_ignored_end_of_sequence_token_is_text_only_on_request() {
    check(|eos| eos, |request| request.stop.ignore_eos = true, "", 5, Finish::Length);
    let keep = |request: &mut Request| (request.stop.ignore_eos, request.report.skip_special_tokens) = (true, false);
    check(|eos| eos, keep, &"<|im_end|>".repeat(5), 5, Finish::Length);
}

#[test]
fn a_stop_token_waits_for_min_tokens() {
    let stop_after_one = |request: &mut Request| (request.stop.token_ids, request.stop.min_tokens) = (vec![A], 1);
    check(|_| A, stop_after_one, "b", 2, Finish::StopToken(A));
    let keep_text = |request: &mut Request| (request.stop.token_ids, request.stop.include_in_output) = (vec![A], true);
    check(|_| A, keep_text, "a", 1, Finish::StopToken(A));
}

#[test]
fn a_stop_string_waits_for_min_tokens() {
    let stop =
        |min| move |request: &mut Request| (request.stop.strings, request.stop.min_tokens) = (vec!["aa".into()], min);
    check(|_| A, stop(0), "", 2, Finish::StopString("aa".into()));
    check(|_| A, stop(3), "aa", 4, Finish::StopString("aa".into()));
    check(|_| A, stop(5), "aaaaa", 5, Finish::Length);
}

#[test]
fn text_that_was_held_back_comes_with_the_last_token() {
    check(|_| A, |request| request.stop.strings = vec!["aaaaaaa".into()], "aaaaa", 5, Finish::Length);
    check(|_| 0xE6, |request| request.stop.max_tokens = Some(1), "\u{FFFD}", 1, Finish::Length);
}
