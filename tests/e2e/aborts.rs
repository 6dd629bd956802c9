//! Callers that hang up at the worst moments.

use serde_json::json;

use crate::traffic::{
    BLOCK, Figures, Reference, ask, call_without_reading, expect_nothing_held, flush, prompt, request, serve,
    until_it_occurs,
};

#[test]
fn a_restore_that_outlasts_its_caller_ends_well_and_is_hit() {
    let (reference, document) = (Reference::start(), request(prompt(0, 5 * BLOCK + 1), 4));
    until_it_occurs(|| {
        let server = serve(8, 16, "--inject-fault slow-copy");
        ask(&server, &document);
        flush(&server);
        let caller = call_without_reading(&server, &document);
        Figures::when(&server, |figures| figures.running() == 1 || figures.restored() > 0);
        drop(caller);
        let left = Figures::when(&server, |figures| figures.running() == 0);
        // This one needs every block that the restore does not write to.
        reference.check(&server, &request(prompt(1, 2 * BLOCK + 1), 4));
        Figures::when(&server, |figures| figures.restored() == 5);
        assert_eq!(reference.check(&server, &document).cached, (5 * BLOCK, 0));
        expect_nothing_held(&server);
        (left.aborted(), left.restored()) == (1, 0)
    });
}

#[test]
fn a_caller_that_leaves_while_room_is_made_for_its_restore_leaves_no_pin_on_the_host() {
    let [stored, resident] = [0, 1].map(|seed| request(prompt(seed, 5 * BLOCK + 1), 1));
    until_it_occurs(|| {
        let server = serve(6, 16, "--inject-fault slow-copy");
        ask(&server, &stored);
        flush(&server);
        ask(&server, &resident);
        let caller = call_without_reading(&server, &stored);
        Figures::when(&server, |figures| figures.running() == 1 || figures.restored() > 0);
        drop(caller);
        let left = Figures::when(&server, |figures| figures.running() == 0);
        expect_nothing_held(&server);
        (left.aborted(), left.count("rekindle:kv_stored_blocks_total")) == (1, 5)
    });
}

#[test]
fn a_caller_that_leaves_during_its_prefill_holds_nothing() {
    for stream in [false, true] {
        let server = serve(1024, 16, "--max-num-batched-tokens 16");
        let mut long = request(prompt(0, 30_000), 1);
        long["stream"] = json!(stream);
        let caller = call_without_reading(&server, &long);
        Figures::when(&server, |figures| figures.computed() > BLOCK);
        drop(caller);
        let left = Figures::when(&server, |figures| figures.running() == 0);
        assert_eq!((left.aborted(), left.count("vllm:generation_tokens_total")), (1, 0));
        expect_nothing_held(&server);
    }
}

#[test]
fn a_caller_that_leaves_while_it_is_preempted_holds_nothing() {
    let reference = Reference::start();
    let [older, younger] = [(0, 600), (1, 1200)].map(|(seed, len)| request(prompt(seed, len), 5000));
    until_it_occurs(|| {
        // Both fit at first, and each would go on until it filled the pool alone.
        let server = serve(64, 64, "");
        let ended = |figures: &Figures| figures.count("vllm:request_success_total") > 0;
        let stayer = call_without_reading(&server, &older);
        Figures::when(&server, |figures| figures.computed() > 0);
        let caller = call_without_reading(&server, &younger);
        Figures::when(&server, |figures| figures.preemptions() > 0 || ended(figures));
        drop(caller);
        let left = Figures::when(&server, |figures| figures.waiting() == 0);
        drop(stayer);
        Figures::when(&server, |figures| figures.running() + figures.waiting() == 0);
        reference.check(&server, &request(prompt(1, 1200), 2));
        expect_nothing_held(&server);
        (left.preemptions(), left.aborted(), ended(&left)) == (1, 1, false)
    });
}
