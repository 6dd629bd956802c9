//! Injected faults: the probes catch each corruption, and with `--verify-kv` it reaches no answer.

use serde_json::json;

use crate::harness::Server;
use crate::probes::{column, findings, verdict};
use crate::traffic::{
    BLOCK, Figures, Reference, ask, ask_together, expect_nothing_held, flush, prompt, request, serve,
};

const REVISIT: &str = "probe revisit dummy:tiny --threads 1 --prompt-tokens 300 --tokens 8 --sessions 3";
const DETERMINISM: &str = "probe determinism dummy:tiny --prompt-tokens 301 --tokens 12";

/// Each corruption, the blocks that it spoils in a restore of five, and the sound ones that come before those.
pub const CORRUPTIONS: [(&str, usize, usize); 3] =
    [("corrupt-restore", 5, 0), ("swapped-blocks", 2, 0), ("late-copy", 1, 4)];

#[test]
fn without_verification_both_probes_catch_each_corruption() {
    for (fault, ..) in CORRUPTIONS {
        verdict(&format!("{REVISIT} --inject-fault {fault}"), "violated", "another answer");
        verdict(&format!("{DETERMINISM} --inject-fault {fault}"), "violated", "host restore");
    }
}

#[test]
fn with_verification_the_probe_gets_the_right_answers_and_sees_what_was_really_restored() {
    // With no block left to restore, the probe cannot vouch for restores.
    for (fault, code) in [("corrupt-restore", 3), ("swapped-blocks", 3), ("late-copy", 0)] {
        let found = findings(&format!("{REVISIT} --force-evict --verify-kv --inject-fault {fault}"), code);
        assert_eq!(column(&found["requests"], "same_as_first"), json!([null, null, null, true, true]), "{fault}");
    }
    verdict(&format!("{REVISIT} --verify-kv"), "holds", "Restored");
}

/// Restores five blocks on a verifying server with one of the [`CORRUPTIONS`].
#[track_caller]
pub fn check_verification(server: &Server, (fault, spoilt, sound): (&str, usize, usize)) {
    let document = request(prompt(0, 5 * BLOCK + 1), 3);
    let cold = ask(server, &document);
    flush(server);
    for cached in [(0, sound * BLOCK), (5 * BLOCK, 0)] {
        let again = ask(server, &document);
        assert_eq!((again.cached, &again.choices), (cached, &cold.choices), "{fault}");
    }
    let figures = Figures::of(server);
    let counts =
        ["rekindle:kv_verified_blocks_total", "rekindle:kv_corrupt_blocks_total", "vllm:prefix_cache_hits_total"];
    assert_eq!(counts.map(|name| figures.count(name)), [5, spoilt, (sound + 5) * BLOCK], "{fault}");
    server.wait_for_log(&format!("{spoilt} of 5 restored KV blocks fail their checksum"));
    expect_nothing_held(server);
}

#[test]
fn a_block_that_fails_its_checksum_is_logged_counted_and_computed_again() {
    for corruption in CORRUPTIONS {
        check_verification(&serve(16, 16, &format!("--verify-kv --inject-fault {}", corruption.0)), corruption);
    }
}

#[test]
fn a_late_copy_spoils_only_what_is_read_before_it_lands() {
    let (server, document) = (serve(16, 16, "--inject-fault late-copy"), request(prompt(0, 5 * BLOCK + 1), 1));
    let cold = ask(&server, &document);
    flush(&server);
    assert_eq!([(); 2].map(|()| ask(&server, &document).choices == cold.choices), [false, true]);
}

/// Has a store of five blocks fail, and then a restore, on a server with `--inject-fault failed-copy`.
#[track_caller]
pub fn check_failed_copies(server: &Server) {
    let document = request(prompt(0, 5 * BLOCK + 1), 3);
    let cold = ask(server, &document);
    for (restored, failed) in [(0, [5.0, 0.0]), (0, [5.0, 5.0]), (0, [10.0, 5.0]), (5 * BLOCK, [10.0, 5.0])] {
        flush(server);
        let again = ask(server, &document);
        assert_eq!((again.cached, &again.choices), ((0, restored), &cold.choices));
        let figures = Figures::of(server);
        let counted = ["\"store", "\"restore"].map(|way| figures.labelled("rekindle:kv_copy_failed_blocks_total", way));
        assert_eq!(counted, failed);
    }
    server.wait_for_log("a copy of 5 KV blocks to the device failed");
    expect_nothing_held(server);
}

#[test]
fn a_failed_copy_is_logged_counted_and_computed_again_with_or_without_verification() {
    for flags in ["", "--verify-kv"] {
        check_failed_copies(&serve(16, 16, &format!("--inject-fault failed-copy {flags}")));
    }
}

#[test]
fn under_load_no_fault_reaches_a_verified_answer() {
    let reference = Reference::start();
    // Three documents that do not fit together, each with readers of its own.
    let reading = |reader: usize| request([prompt(reader % 3, 5 * BLOCK), prompt(10 + reader, 20)].concat(), 20);
    let requests: Vec<_> = (0..9).map(reading).collect();
    let expected: Vec<_> = requests.iter().map(|request| reference.answer(request).choices).collect();
    for fault in ["corrupt-restore", "swapped-blocks", "late-copy", "failed-copy"] {
        let server = serve(12, 64, &format!("--verify-kv --inject-fault {fault} --prefetch-policy queued"));
        for _ in 0..3 {
            let answers: Vec<_> = ask_together(&server, &requests).into_iter().map(|answer| answer.choices).collect();
            assert_eq!(answers, expected, "{fault}");
        }
        let figures = Figures::of(&server);
        let caught = ["rekindle:kv_corrupt_blocks_total", "rekindle:kv_copy_failed_blocks_total"];
        assert!(caught.iter().any(|name| figures.count(name) > 0), "{fault}");
        expect_nothing_held(&server);
    }
}
