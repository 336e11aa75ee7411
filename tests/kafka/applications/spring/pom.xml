<?xml version="1.0" encoding="UTF-8"?>
<!-- Names the jars of Spring Boot and Spring Kafka, which programs.py fetches. Nothing is built from this. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>geminga</groupId>
  <artifactId>spring-application</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.springframework.boot</groupId>
      <artifactId>spring-boot-starter-kafka</artifactId>
      <version>4.2.0</version>
    </dependency>
  </dependencies>
</project>
