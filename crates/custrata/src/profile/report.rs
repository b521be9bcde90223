//! The table by name, and the latest records.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "serde")]
use super::record::seconds;
use super::{Category, Record};

/// Past this many rows, new names share one row for each category.
const MAX_ROWS: usize = 4096;
const OTHER_NAMES: &str = "(other names)";

/// All records of one name and category.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Row {
    /// The records' name.
    pub name: Arc<str>,
    /// What sort of work they were.
    pub category: Category,
    /// How many there were.
    pub count: u64,
    /// How many of them were [timed](Record::timed).
    pub timed: u64,
    /// Their time together.
    #[cfg_attr(feature = "serde", serde(rename = "total_seconds", serialize_with = "seconds"))]
    pub total: Duration,
    /// The shortest.
    #[cfg_attr(feature = "serde", serde(rename = "min_seconds", serialize_with = "seconds"))]
    pub min: Duration,
    /// The average.
    #[cfg_attr(feature = "serde", serde(rename = "mean_seconds", serialize_with = "seconds"))]
    pub mean: Duration,
    /// The longest.
    #[cfg_attr(feature = "serde", serde(rename = "max_seconds", serialize_with = "seconds"))]
    pub max: Duration,
    /// The row's share, from 0 to 1, of all GPU time, or of all host time for moves and fences.
    pub share: f64,
    /// Their bytes together.
    pub bytes: u64,
}

/// What a profiler has seen. It prints as a table.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Report {
    rows: Vec<Row>,
    records: Vec<Record>,
    lost: u64,
}

impl Report {
    /// The GPU's rows and then the host's, each by falling total.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The first row of this name.
    pub fn row(&self, name: &str) -> Option<&Row> {
        self.rows.iter().find(|row| *row.name == *name)
    }

    /// The timeline: the latest timed records, by start. The rows also count the earlier ones.
    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// The number of records that are missing, because the queue was full or the device faulted.
    pub fn lost(&self) -> u64 {
        self.lost
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rows in self.rows.chunk_by(|a, b| a.category.is_on_gpu() == b.category.is_on_gpu()) {
            let clock = if rows[0].category.is_on_gpu() { "GPU" } else { "host" };
            let [count, total, min, mean, max] = ["count", "total", "min", "mean", "max"];
            writeln!(
                f,
                "{clock:6} {count:>9} {total:>10} {min:>10} {mean:>10} {max:>10}  share  name"
            )?;
            for Row { name, category, count, timed, total, min, mean, max, share, .. } in rows {
                write!(f, "{category:6} {count:9}")?;
                [total, min, mean, max].iter().try_for_each(|time| write!(f, " {time:>10.2?}"))?;
                // A label cannot forge a row, or steer a terminal.
                write!(f, " {:5.1}%  {}", share * 100.0, name.replace(char::is_control, " "))?;
                if timed < count { writeln!(f, " (estimated from {timed})") } else { writeln!(f) }?;
            }
        }
        match self.lost {
            0 if self.rows.is_empty() => writeln!(f, "nothing was recorded"),
            0 => Ok(()),
            lost => writeln!(f, "{lost} more could not be recorded"),
        }
    }
}

/// Accumulates records into rows and a bounded timeline.
pub(super) struct ReportBuilder {
    rows: HashMap<(Arc<str>, Category), Row>,
    latest: VecDeque<Record>,
    timeline_limit: usize,
    lost: u64,
}

impl ReportBuilder {
    pub(super) fn new(timeline_limit: usize) -> Self {
        Self { rows: HashMap::new(), latest: VecDeque::new(), timeline_limit, lost: 0 }
    }

    pub(super) fn add(&mut self, records: Vec<Record>, lost: u64) {
        self.lost += lost;
        for record in records {
            let mut key = (record.name.clone(), record.category);
            if self.rows.len() >= MAX_ROWS && !self.rows.contains_key(&key) {
                key.0 = OTHER_NAMES.into();
            }
            let row = self.rows.entry(key).or_insert_with_key(|(name, category)| Row {
                name: name.clone(),
                category: *category,
                count: 0,
                timed: 0,
                total: Duration::ZERO,
                min: Duration::MAX,
                mean: Duration::ZERO,
                max: Duration::ZERO,
                share: 0.0,
                bytes: 0,
            });
            row.count += 1;
            row.total += record.duration;
            row.min = row.min.min(record.duration);
            row.max = row.max.max(record.duration);
            row.bytes += record.bytes as u64;
            row.timed += u64::from(record.timed);
            self.latest.extend(record.timed.then_some(record));
            if self.latest.len() > self.timeline_limit {
                self.latest.pop_front();
            }
        }
    }

    pub(super) fn report(&self) -> Report {
        let mut rows: Vec<_> = self.rows.values().cloned().collect();
        let on_gpu = |row: &Row| row.category.is_on_gpu();
        rows.sort_by(|a, b| (on_gpu(b), b.total, &a.name).cmp(&(on_gpu(a), a.total, &b.name)));
        for rows in rows.chunk_by_mut(|a, b| on_gpu(a) == on_gpu(b)) {
            let all: Duration = rows.iter().map(|row| row.total).sum();
            for row in rows {
                row.mean =
                    Duration::from_nanos((row.total.as_nanos() / u128::from(row.count)) as u64);
                row.share = row.total.div_duration_f64(all.max(Duration::from_nanos(1)));
            }
        }
        let mut records: Vec<_> = self.latest.iter().cloned().collect();
        records.sort_by_key(|record| record.start);
        Report { rows, records, lost: self.lost }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Track;

    fn record(name: &str, category: Category, micros: u64) -> Record {
        let (start, duration) = (Duration::ZERO, Duration::from_micros(micros));
        let track = Track::Stream(1);
        Record {
            name: name.into(),
            category,
            track,
            start,
            duration,
            timed: true,
            bytes: 0,
            launch: None,
        }
    }

    #[test]
    fn the_table_sums_by_name_and_keeps_the_two_clocks_apart() {
        let mut totals = ReportBuilder::new(0);
        let launches = [("a\nb", 25), ("c", 10), ("c", 20), ("c", 45)];
        totals.add(launches.map(|(name, time)| record(name, Category::Launch, time)).into(), 0);
        totals.add(vec![record("c", Category::Fence, 2000)], 3);
        let expected = "\
GPU        count      total        min       mean        max  share  name
launch         3    75.00µs    10.00µs    25.00µs    45.00µs  75.0%  c
launch         1    25.00µs    25.00µs    25.00µs    25.00µs  25.0%  a b
host       count      total        min       mean        max  share  name
fence          1     2.00ms     2.00ms     2.00ms     2.00ms 100.0%  c
3 more could not be recorded
";
        assert_eq!(totals.report().to_string(), expected);
    }

    #[test]
    fn endless_names_share_a_row() {
        let mut totals = ReportBuilder::new(0);
        let names = 0..MAX_ROWS + 50;
        totals.add(names.map(|i| record(&i.to_string(), Category::Launch, 1)).collect(), 0);
        let report = totals.report();
        assert_eq!(report.rows().len(), MAX_ROWS + 1);
        assert_eq!(report.row(OTHER_NAMES).map(|row| row.count), Some(50));
    }
}
