use custrata_info::{ComputeCapability, Error};

#[test]
fn capabilities_read_as_people_write_them() {
    let cases = [
        ((9, 0), &["9.0", "9", "90", "sm_90", "SM_90a", "sm90", " compute_90\r\n"][..]),
        ((12, 0), &["12.0", "12", "120", "sm_120f"]),
        ((10, 3), &["10.3", "103", "sm_103"]),
        ((25, 1), &["25.1", "sm_251"]),
    ];
    for ((major, minor), texts) in cases {
        for text in texts {
            assert_eq!(text.parse().ok(), Some(ComputeCapability::new(major, minor)), "{text:?}");
        }
    }
}

#[test]
fn other_text_is_refused_briefly() {
    let long = "0".repeat(10_000);
    for text in
        ["", "sm_", "9.", ".0", "9.0.1", "-9.0", "9.+0", "hopper", "９", "9999999999", &long]
    {
        let error = text.parse::<ComputeCapability>().unwrap_err();
        assert!(matches!(error, Error::MalformedCapability(_)) && error.to_string().len() < 120);
    }
}

#[test]
fn names_and_order_have_no_upper_cap() {
    let rising = [(7, 5), (9, 0), (10, 0), (12, 1), (42, 7)];
    let rising = rising.map(|(major, minor)| ComputeCapability::new(major, minor));
    assert!(rising.is_sorted());
    assert_eq!(rising.map(|it| it.sm_name()), ["sm_75", "sm_90", "sm_100", "sm_121", "sm_427"]);
    let cores = rising.map(|it| it.cores_per_sm());
    assert_eq!(cores, [Some(64), Some(128), Some(128), Some(128), None]);
}
