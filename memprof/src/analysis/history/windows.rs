//! Chooses the events that are kept one by one.

use std::ops::Range;

/// Ordinals of a process's events.
pub(super) type Window = Range<u64>;

/// A step that matters, and the event in it that matters most.
#[derive(Clone, Debug)]
pub(super) struct Focus {
    pub step: Window,
    pub anchor: u64,
}

/// At most `budget` events of `all`, in ordered windows that do not touch. Each focus, in order, has
/// its whole step if that still fits, and else an equal share around its anchor. What is left over
/// widens them all.
pub(super) fn choose(all: Window, foci: &[Focus], budget: u64) -> Vec<Window> {
    if all.end - all.start <= budget {
        return vec![all];
    }
    let (mut windows, mut left) = (Vec::<Window>::new(), budget);
    for (index, Focus { step, anchor }) in foci.iter().enumerate() {
        if windows.iter().any(|it| it.start <= step.start && step.end <= it.end) {
            continue;
        }
        let length = step.end - step.start;
        let length = if length <= left { length } else { left / (foci.len() - index) as u64 };
        // What led to the anchor matters more than what followed.
        let start = anchor.saturating_sub(length * 3 / 4).clamp(step.start, step.end - length);
        windows.push(start..start + length);
        left -= length;
    }
    let margin = left / (2 * windows.len().max(1) as u64);
    windows.sort_by_key(|it| it.start);
    let mut merged = Vec::<Window>::new();
    for window in windows {
        let start = window.start.saturating_sub(margin).max(all.start);
        let end = (window.end + margin).min(all.end);
        match merged.last_mut() {
            Some(last) if start <= last.end => last.end = last.end.max(end),
            _ if start < end => merged.push(start..end),
            _ => {}
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn focus() -> impl Strategy<Value = Focus> {
        let focus = |(start, length, offset): (u64, u64, u64)| Focus {
            step: start..start + length,
            anchor: start + offset % length,
        };
        (0..700_u64, 1..300_u64, any::<u64>()).prop_map(focus)
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn windows_stay_in_budget_and_cover_the_steps_that_fit(
            foci in prop::collection::vec(focus(), 1..=3),
            budget in 6..1200_u64,
        ) {
            let windows = choose(0..1000, &foci, budget);
            let covers = |step: &Window| windows.iter().any(|it| it.start <= step.start && step.end <= it.end);
            prop_assert!(windows.iter().map(|it| it.end - it.start).sum::<u64>() <= budget);
            prop_assert!(windows.array_windows().all(|[a, b]| a.end < b.start));
            prop_assert!(windows.iter().any(|it| it.contains(&foci[0].anchor)));
            let mut sum = 0;
            for Focus { step, .. } in &foci {
                sum += step.end - step.start;
                prop_assert!(sum > budget || covers(step));
            }
        }
    }
}
