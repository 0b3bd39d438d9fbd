-- Reads spanwatch's feed from Kafka into the tables of tables.sql. Put in your own brokers and prefix.

CREATE TABLE spanwatch_kafka (record String)
ENGINE = Kafka
SETTINGS
    kafka_broker_list = 'localhost:9092',
    kafka_topic_list = 'spanwatch.feed',
    kafka_group_name = 'clickhouse',
    kafka_format = 'JSONAsString';

CREATE MATERIALIZED VIEW spanwatch_from_kafka TO spanwatch_feed AS
SELECT record FROM spanwatch_kafka;
