//! Writes metrics in Prometheus's text format.
//!
//! There is no metric registry. `metrics.rs` builds each scrape afresh from the current snapshot,
//! so a series disappears together with its service.

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use tagway_engine::telemetry::Durations;

/// A scrape in the making. Each metric family is encoded when the next one begins, because the text
/// takes a fraction of the memory.
pub struct Exposition {
    text: prometheus::Result<String>,
    pending: Vec<MetricFamily>,
}

impl Default for Exposition {
    fn default() -> Self {
        Self {
            text: Ok(String::new()),
            pending: Vec::new(),
        }
    }
}

/// The samples of one metric.
pub struct Family<'a>(&'a mut MetricFamily);

impl Exposition {
    pub fn counter(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::COUNTER)
    }

    pub fn gauge(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::GAUGE)
    }

    pub fn histogram(&mut self, name: &str, help: &str) -> Family<'_> {
        self.family(name, help, MetricType::HISTOGRAM)
    }

    /// Adds the standard `process_*` metrics, which come from `/proc`. Each is also offered with
    /// the prefix `tagway_`, as all other metrics are.
    pub fn process(&mut self) {
        #[cfg(target_os = "linux")]
        {
            use prometheus::core::Collector;
            use prometheus::process_collector::ProcessCollector;
            for namespace in ["", "tagway"] {
                let own = ProcessCollector::new(std::process::id().cast_signed(), namespace);
                self.pending.extend(own.collect());
            }
        }
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricType) -> Family<'_> {
        self.encode_pending();
        let mut family = MetricFamily::default();
        family.set_name(format!("tagway_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        Family(self.pending.push_mut(family))
    }

    pub fn render(mut self) -> prometheus::Result<String> {
        self.encode_pending();
        self.text
    }

    fn encode_pending(&mut self) {
        let mut families = std::mem::take(&mut self.pending);
        families.retain(|family| !family.get_metric().is_empty());
        if let Ok(text) = &mut self.text
            && let Err(cause) = TextEncoder::new().encode_utf8(&families, text)
        {
            self.text = Err(cause);
        }
    }
}

impl Family<'_> {
    /// Adds one sample to a counter or a gauge.
    pub fn add(&mut self, labels: &[(&str, &str)], value: f64) {
        let mut metric = labelled(labels);
        if self.0.get_field_type() == MetricType::COUNTER {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        self.0.mut_metric().push(metric);
    }

    pub fn add_durations(&mut self, labels: &[(&str, &str)], durations: &Durations) {
        let bucket = |(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let mut histogram = Histogram::default();
        histogram.set_bucket(durations.cumulative().map(bucket).into());
        histogram.set_sample_count(durations.count());
        histogram.set_sample_sum(durations.sum().as_secs_f64());
        let mut metric = labelled(labels);
        metric.set_histogram(histogram);
        self.0.mut_metric().push(metric);
    }
}

fn labelled(labels: &[(&str, &str)]) -> Metric {
    let pair = |(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name((*name).to_owned());
        pair.set_value((*value).to_owned());
        pair
    };
    Metric::from_label(labels.iter().map(pair).collect())
}
