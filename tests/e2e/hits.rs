//! What may be hit in the cache, and what may not.

use serde_json::json;

use crate::traffic::{BLOCK, Figures, Reference, call_without_reading, flush, prompt, request, serve};

#[test]
fn a_prompt_whose_every_block_is_cached_still_computes_its_last() {
    let reference = Reference::start();
    for blocks in [1, 3] {
        let (server, request) = (serve(16, 16, ""), request(prompt(0, blocks * BLOCK), 1));
        reference.check(&server, &request);
        assert_eq!(Figures::of(&server).count("rekindle:kv_cached_blocks"), blocks);
        assert_eq!(reference.check(&server, &request).cached, ((blocks - 1) * BLOCK, 0));
        flush(&server);
        assert_eq!(reference.check(&server, &request).cached, (0, (blocks - 1) * BLOCK));
        assert_eq!(Figures::of(&server).computed(), (blocks + 2) * BLOCK);
    }
}

#[test]
fn a_block_is_hit_only_after_the_same_prefix_and_under_the_same_salt() {
    let (reference, server) = (Reference::start(), serve(64, 0, ""));
    let [a, b, c] = [0, 1, 2].map(|seed| prompt(seed, BLOCK));
    let as_text: String = a.iter().map(|&id| char::from(id as u8)).collect();
    let as_bytes: String = a.iter().flat_map(|id| id.to_le_bytes()).map(char::from).collect();
    let (first_letter, first_token) = (format!("s{}", &as_text[..1]), format!("s{}", &as_bytes[..4]));
    for (salt, parts, hit) in [
        (None, vec![&a[..], &b], 0),
        (None, vec![&a, &b], 2),
        // The same block after another, and after none.
        (None, vec![&c, &b], 0),
        (None, vec![&c, &a], 1),
        (None, vec![&b], 0),
        (Some("s"), vec![&a, &b], 0),
        (Some("t"), vec![&a, &b], 0),
        (Some("s"), vec![&a, &b], 2),
        // The same bytes, with the border between the salt and the tokens elsewhere.
        (Some(&*first_letter), vec![&a[1..], &b], 0),
        (Some(&first_token), vec![&a[1..], &b], 0),
        (Some(&as_text), vec![&b], 0),
        (Some(&as_bytes), vec![&b], 0),
    ] {
        let mut request = request([parts.concat(), vec![0]].concat(), 2);
        request["cache_salt"] = json!(salt);
        assert_eq!(reference.check(&server, &request).cached, (hit * BLOCK, 0), "{request}");
    }
}

#[test]
fn a_block_that_an_answers_last_token_would_fill_is_not_hit() {
    let (reference, server) = (Reference::start(), serve(16, 0, ""));
    let endings = [json!({"max_tokens": 1}), json!({"stop_token_ids": [65]}), json!({"stop": "A"})];
    for (seed, ending) in endings.iter().enumerate() {
        // The answer is one token, whose KV is never computed.
        for (len, hit) in [(2 * BLOCK - 1, BLOCK), (2 * BLOCK, 2 * BLOCK)] {
            let prompt = prompt(100 * seed + len, len);
            let mut stopped = request(&prompt[..], 9);
            stopped["logit_bias"] = json!({"65": 100});
            stopped.as_object_mut().unwrap().extend(ending.as_object().unwrap().clone());
            assert_eq!(reference.check(&server, &stopped).choices[0].token_ids, [65], "{ending}");
            let continued = request([prompt, vec![65, 66]].concat(), 2);
            assert_eq!(reference.check(&server, &continued).cached, (hit, 0), "{ending}");
        }
    }
}

#[test]
fn of_an_aborted_prompt_only_the_blocks_that_were_finished_are_hit() {
    let (reference, server) = (Reference::start(), serve(1024, 0, "--max-num-batched-tokens 7"));
    let long = prompt(0, 30_000);
    let caller = call_without_reading(&server, &request(&long[..], 1));
    Figures::when(&server, |figures| figures.computed() > BLOCK);
    drop(caller);
    let computed = Figures::when(&server, |figures| figures.aborted() == 1 && figures.running() == 0).computed();
    let again = reference.check(&server, &request(&long[..computed + 2 * BLOCK], 2));
    assert_eq!(again.cached, (computed / BLOCK * BLOCK, 0));
}
