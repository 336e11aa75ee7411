<?xml version="1.0" encoding="UTF-8"?>
<!-- Drives a broker with RabbitMQ's Java client and Spring AMQP. tests/amqp/run.py starts the broker and this. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>geminga</groupId>
  <artifactId>amqp-suite</artifactId>
  <version>0</version>

  <properties>
    <build.directory>${project.basedir}/../../../target/amqp/java</build.directory>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <!-- Try -Dclient.log=info to see why a client reconnects. -->
    <client.log>off</client.log>
  </properties>

  <dependencies>
    <dependency>
      <groupId>com.rabbitmq</groupId>
      <artifactId>amqp-client</artifactId>
      <version>5.37.1</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.springframework.amqp</groupId>
      <artifactId>spring-rabbit</artifactId>
      <version>4.2.0</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>5.14.5</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <!--
    Maven's defaults for the output directories go through project.build.directory, which it takes
    for the same name as our property, and so for a cycle. Hence all of them are given here.
  -->
  <reporting>
    <outputDirectory>${build.directory}/site</outputDirectory>
  </reporting>

  <build>
    <directory>${build.directory}</directory>
    <outputDirectory>${build.directory}/classes</outputDirectory>
    <testOutputDirectory>${build.directory}/test-classes</testOutputDirectory>
    <plugins>
      <plugin>
        <artifactId>maven-resources-plugin</artifactId>
        <version>3.3.1</version>
      </plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.14.1</version>
        <configuration>
          <proc>none</proc>
          <compilerArgs>
            <arg>-Xlint:all</arg>
            <arg>-Werror</arg>
          </compilerArgs>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <version>3.5.4</version>
        <configuration>
          <!-- The runs are too short for the optimising compiler to pay for itself. -->
          <argLine>-Xmx1g -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Duser.language=en</argLine>
          <systemPropertyVariables>
            <org.slf4j.simpleLogger.defaultLogLevel>${client.log}</org.slf4j.simpleLogger.defaultLogLevel>
          </systemPropertyVariables>
          <properties>
            <configurationParameters>
              junit.jupiter.execution.timeout.default = 90 s
            </configurationParameters>
          </properties>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
