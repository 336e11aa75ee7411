<?xml version="1.0" encoding="UTF-8"?>
<!-- Names the jars of Kafka Streams, which programs.py fetches. Nothing is built from this. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>geminga</groupId>
  <artifactId>streams-application</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <!-- In 4.2.1 a rebalance stalls for a minute if the admin client remembers a dead broker as a leader. -->
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-streams</artifactId>
      <version>4.4.0</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
